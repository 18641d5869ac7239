"""Writes a transcript as subtitles, in the SRT or the WebVTT format."""

import html

from hpu_mm.outputs import Transcript

# SRT has no escapes, so the characters of its arrows, tags and overrides become their full-width forms.
_SRT_MARKUP = {ord(character): ord(character) + 0xFEE0 for character in "<>{}\\"}


def subtitles(transcript: Transcript, vtt: bool) -> str:
    """Returns a WebVTT or SRT file with a cue for each segment, escaped so that no text reads as markup."""

    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        whole = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}"
        return f"{whole}{'.' if vtt else ','}{milliseconds % 1000:03}"

    cues = ["WEBVTT\n"] if vtt else []
    for number, segment in enumerate(transcript.segments, 1):
        line = " ".join(segment.text.split())  # An empty line would end the cue.
        line = html.escape(line, quote=False) if vtt else line.translate(_SRT_MARKUP)
        cues.append(f"{number}\n{clock(segment.start)} --> {clock(segment.end)}\n{line}\n")
    return "\n".join(cues)
