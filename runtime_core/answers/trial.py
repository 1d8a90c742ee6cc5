"""Compiles grammars in a process of its own, where a crash, a long wait or a flood of memory is harmless.

It reads a JSON object with llguidance's `limits` and the `grammars`. For each grammar it prints a line of JSON with the
error, which is empty if there is none. It imports nothing of this package, so that it starts in milliseconds.
"""

import json
import sys
import threading

CPU_SECONDS = 1.5
MEMORY_BYTES = 2**30
_STACK_BYTES = 6 * 2**20  # less than a thread's usual 8 MiB, so that what passes here has room to spare there


def _limit_this_process() -> None:
    """Windows has none of these limits, so there only the caller's timeout applies."""
    if sys.platform != "win32":
        import resource
        import signal

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process, even if the caller is gone
        threading.stack_size(_STACK_BYTES)


def _compile_each(grammars: list[str], limits: dict[str, int]) -> None:
    import llguidance

    tokenizer = llguidance.LLTokenizer("byte")
    for grammar in grammars:
        own_limits = llguidance.LLParserLimits(**limits, verbose_errors=False)  # type: ignore[arg-type]
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=own_limits)
        matcher.compute_bitmask()
        print(json.dumps(matcher.get_error() if matcher.is_error() else ""), flush=True)


if __name__ == "__main__":
    job = json.load(sys.stdin)
    _limit_this_process()
    threading.Thread(target=_compile_each, kwargs=job).start()
