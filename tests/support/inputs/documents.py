"""Generates PDFs and TIFFs for the tests."""

import base64
import io

import pypdfium2


def saved(pages, kind, **options):
    """Returns the images as one PDF or TIFF file. A PDF has 144 dpi, at which the engine renders pages."""
    # The pages are copied, because Pillow leaves the options of a save on the images.
    buffer, pages = io.BytesIO(), [page.copy() for page in pages]
    options = {"resolution": 144, "quality": 100, "subsampling": 0} if kind == "PDF" else options
    pages[0].save(buffer, kind, save_all=True, append_images=pages[1:], **options)
    return buffer.getvalue()


def rendered(pdf):
    """Returns a PDF's pages as pictures at 144 dpi."""
    return [page.render(scale=2).to_pil().convert("RGB") for page in pypdfium2.PdfDocument(pdf)]


def file_part(content):
    data = f"data:application/pdf;base64,{base64.b64encode(content).decode()}"
    return {"type": "file", "file": {"filename": "scan", "file_data": data}}


def vector_pdf(drawing, page="/MediaBox [0 0 100 50]", catalog="", more=()):
    """Returns a PDF of one page with this drawing. It has no cross-reference table, which readers rebuild."""
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R /Contents 4 0 R {page} >>",
        stream(drawing),
        *more,
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()


def stream(content, keys=""):
    return f"<< /Length {len(content)} {keys} >>\nstream\n{content}\nendstream"
