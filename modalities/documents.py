"""Documents as people have them: plain text, web pages, PDF and Word, alone or in a folder."""

import io
import logging
from pathlib import Path
from zipfile import ZipFile

from parsp_mm.errors import ParspError, first_line, require

from .files import check_archive, ending_of, read_bytes, read_text

PLAIN = ("txt", "text", "md", "markdown", "mdx", "rst", "adoc")
CONVERTERS = {"html": "HtmlConverter", "htm": "HtmlConverter", "pdf": "PdfConverter", "docx": "DocxConverter"}
ENDINGS = (*PLAIN, *CONVERTERS)
EXTRA = (
    'the extra `documents`; run `pip install ".[documents]"` in the project, or `pip install "markitdown[pdf,docx]"`'
)


def document_text(path: Path) -> str:
    """A file of any other ending is taken as text."""
    if (ending := ending_of(path)) not in CONVERTERS:
        return read_text(path)
    content = io.BytesIO(read_bytes(path) if ending in ("pdf", "docx") else read_text(path).encode())
    try:
        import markitdown.converters
    except ImportError:
        raise ParspError(f"{path}: reading this needs {EXTRA}") from None
    # It reports each flaw of a font.
    logging.getLogger("pdfminer").setLevel(logging.ERROR)
    try:
        if ending == "docx":
            check_archive(path, ZipFile(content))
            content.seek(0)
        # The one converter, since the library's own choice would take a damaged file for plain text.
        converter = getattr(markitdown.converters, CONVERTERS[ending])()
        text: str = converter.convert(content, markitdown.StreamInfo(charset="utf-8")).markdown
    except markitdown.MissingDependencyException:
        raise ParspError(f"{path}: reading this needs {EXTRA}") from None
    except ParspError:
        raise
    except Exception as error:  # Each parser has errors of its own.
        raise ParspError(f"{path} is damaged or has a password: {first_line(error)}") from error
    require(bool(text.strip()) or ending != "pdf", f"{path} holds no text. If it is a scan, run OCR on it first.")
    return text.replace("\f", "")
