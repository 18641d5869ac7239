"""This script lists or renders the pages of the PDF on its standard input, as an isolated decoder.

PDFium is not thread-safe, and a page may take any amount of time and memory, so it needs a process of its
own. The script imports nothing from `hpu_mm`, so that it starts quickly.
"""

import ctypes
import json
import sys
from contextlib import suppress

import pypdfium2

# The script exits with these two statuses. With LACKS_FONT, its output is the font's name.
NEEDS_PASSWORD = 3
LACKS_FONT = 4
COUNT_MANY = -1  # With this as `max_pages`, standard input is not a PDF, but a JSON list of PDFs' paths.
_NO_EXTENT = 0.1  # A glyph's box is empty if a side has fewer points than this.
_WHITE = (255, 255, 255, 255)


def main(max_pages: int, *wanted: int) -> int:
    """Prints the page count and the first `max_pages` page sizes in points as JSON, or renders one page.

    If `wanted` gives a page's index, a width and a height, the output is that page's RGB bytes. The function
    returns the script's exit status.
    """
    if max_pages == COUNT_MANY:
        sys.stdin.seek(0)
        return _count_many(json.load(sys.stdin))
    try:
        document = pypdfium2.PdfDocument(sys.stdin.buffer)
    except pypdfium2.PdfiumError as error:
        return NEEDS_PASSWORD if "password" in str(error).lower() else 1
    if not wanted:
        sizes = [_size_of(document, index) for index in range(min(len(document), max_pages))]
        print(json.dumps({"count": len(document), "sizes": sizes}))
        return 0
    index, width, height = wanted
    document.init_forms()  # Without this call, filled form fields would be rendered blank.
    page = document[index]
    if (font := _missing_font(page)) is not None:
        sys.stdout.buffer.write(font)
        return LACKS_FONT
    raw = pypdfium2.raw
    bitmap = pypdfium2.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
    bitmap.fill_rect(_WHITE, 0, 0, width, height)
    area = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER)
    raw.FPDF_RenderPageBitmap(*area)
    if document.formenv:
        raw.FPDF_FFLDraw(document.formenv, *area)
    sys.stdout.buffer.write(bitmap.buffer)
    return 0


def _count_many(paths: list[str]) -> int:
    """Prints each PDF's page count on a line of its own, with 0 for a file that cannot be read."""
    for path in paths:
        count = 0
        with suppress(pypdfium2.PdfiumError, OSError), open(path, "rb") as file:  # noqa: PTH123
            document = pypdfium2.PdfDocument(file)
            count = len(document)
            document.close()
        print(count, flush=True)  # The counts so far survive a file that crashes this process.
    return 0


def _size_of(document: pypdfium2.PdfDocument, index: int) -> tuple[float, float]:
    """Returns a page's size in points. A damaged page gives zeros, so that the others stay readable."""
    with suppress(pypdfium2.PdfiumError):
        return document.get_page_size(index)
    return 0, 0


def _missing_font(page: pypdfium2.PdfPage) -> bytes | None:
    """Returns the name of a missing font whose letters or digits PDFium would silently leave blank."""
    raw = pypdfium2.raw
    text = page.get_textpage()
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        run = raw.FPDFText_GetTextObject(text, index)
        if not (run and code <= sys.maxunicode and chr(code).isalnum()):
            continue
        font = raw.FPDFTextObj_GetFont(run)
        # The OCR text of a scanned page is invisible, and so needs no font.
        is_hidden = raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
        if is_hidden or raw.FPDFFont_GetIsEmbedded(font) or raw.FPDFFont_GetGlyphPath(font, code, 1.0):
            continue
        left, bottom, right, top = text.get_charbox(index)
        if min(right - left, top - bottom) < _NO_EXTENT:  # A Type 3 glyph has no path, but it has a box.
            name = ctypes.create_string_buffer(128)
            raw.FPDFFont_GetBaseFontName(font, name, len(name))
            return name.value
    return None


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
