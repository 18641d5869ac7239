"""This package holds each API's request bodies, handler and replies, and the parts that the APIs share."""
