"""This package has the files, chats and traces that the tests send."""
