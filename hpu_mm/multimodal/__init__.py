"""This package downloads, opens and decodes images, documents, videos and audio, within set limits."""
