"""A script that prints the text of a PDF. Its arguments are the path and two CPU limits.

It runs in a subprocess because a small PDF can take unbounded time and memory in native code.
"""

import os
import sys
import threading
import time

import pypdfium2  # type: ignore[import-untyped]

_MAX_PAGE_COUNT = 10_000
_MAX_TEXT_BYTES = 50 * 2**20
_MAX_MEMORY_BYTES = 2 * 2**30
_SECONDS_PER_PAGE = 0.015  # A full page takes 2 to 7 ms, however well it is compressed.
_LINE_END_HYPHEN = "\x02"  # PDFium's marker for a hyphen and the line break that follows it.


class CPULimit:
    """A limit of `seconds` of CPU time, which distinct pages extend by up to `extra_seconds`."""

    def __init__(self, seconds: float, extra_seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.process_time() + seconds
        self._final_deadline = self._deadline + extra_seconds
        self._text_hashes: set[int] = set()

    def record_page(self, text: str) -> None:
        """Extend the deadline for the page with `text`, to at most `seconds` from now."""
        if hash(text) not in self._text_hashes:  # Repeating a page adds almost no bytes to a file.
            self._text_hashes.add(hash(text))
            max_deadline = min(time.process_time() + self._seconds, self._final_deadline)
            self._deadline = min(self._deadline + _SECONDS_PER_PAGE, max_deadline)

    def exit_at_deadline(self) -> None:
        while time.process_time() < self._deadline:
            time.sleep(0.05)
        message = f"Text extraction exceeded the limit of {self._seconds:.1f} s."
        print(message, "Convert it to text first.", file=sys.stderr, flush=True)
        os._exit(1)


def print_pages(path: str, cpu_limit: CPULimit) -> None:
    pages, byte_count = pypdfium2.PdfDocument(path), 0
    if len(pages) > _MAX_PAGE_COUNT:
        raise ValueError(f"It has {len(pages):,} pages; the limit is {_MAX_PAGE_COUNT:,}.")
    for page in pages:
        text = page.get_textpage().get_text_bounded().replace(_LINE_END_HYPHEN, "-")
        page.close()
        cpu_limit.record_page(text)
        byte_count += sys.stdout.buffer.write(f"{text}\n\n".encode(errors="replace"))
        if byte_count > _MAX_TEXT_BYTES:
            raise ValueError(f"Its text exceeds the limit of {_MAX_TEXT_BYTES >> 20} MB.")


def main() -> None:
    cpu_limit = CPULimit(float(sys.argv[2]), float(sys.argv[3]))
    threading.Thread(target=cpu_limit.exit_at_deadline, daemon=True).start()
    if sys.platform == "linux":
        import resource

        limits = {*resource.getrlimit(resource.RLIMIT_DATA)} - {resource.RLIM_INFINITY}
        resource.setrlimit(resource.RLIMIT_DATA, (min({_MAX_MEMORY_BYTES, *limits}),) * 2)
    try:
        print_pages(sys.argv[1], cpu_limit)
    except (pypdfium2.PdfiumError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
