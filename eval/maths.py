"""Whether two expressions in LaTeX are equal, by `math_verify`.

It runs in a process of its own, since sympy may work for ever on an answer such as 9^{9^{9^9}}, and only a process can
be stopped from any thread and on any system. This file is that process's program, so it imports nothing of ours.
"""

import atexit
import json
import re
import subprocess
import sys
import threading
from contextlib import suppress

SECONDS = 5
READY = "ready\n"
FIGURES = 6


class Judge:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def are_equal(self, true: str, given: str) -> bool:
        """What cannot be read, or decided in time, is not equal."""
        with self._lock:
            process, reply = self._running(), ""
            assert process.stdin and process.stdout
            deadline = threading.Timer(SECONDS, process.kill)
            deadline.start()
            try:
                with suppress(OSError):
                    print(json.dumps([true, given]), file=process.stdin, flush=True)
                    reply = process.stdout.readline()
            finally:
                deadline.cancel()
                # Also after Ctrl-C, or the next question would get this one's reply.
                if not reply:
                    self.stop()
            return reply == "true\n"

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def _running(self) -> "subprocess.Popen[str]":
        if self._process is None or self._process.poll() is not None:
            self.stop()
            # -P keeps this folder's modules from hiding others of the same name.
            command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
            assert process.stdout
            if process.stdout.readline() != READY:
                raise RuntimeError("math_verify did not start; run `pip install math-verify`")
            self._process = process
        return self._process


def _serve() -> None:
    import logging
    import warnings

    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    print(READY, end="", file=replies, flush=True)
    for line in sys.stdin:
        # Only its grammar of LaTeX: its reader of plain expressions hands them to `eval`.
        true, given = (parse(rf"$\boxed{{{text}}}$", [LatexExtractionConfig()]) for text in json.loads(line))
        # It rounds to a number of places, which would make all small decimals equal.
        places = FIGURES + max(map(len, re.findall(r"(?<![\d.])0?\.(0*)", line)), default=0)
        print(json.dumps(bool(verify(true, given, float_rounding=places))), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
