"""This package turns a whole recording into a transcript, and a transcript into subtitles."""
