"""Measures the time from a picture to the first token on SmolVLM, beside llama-server on the same two files."""

import argparse
import base64
import contextlib
import io
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks.prepare import DEFAULT_WORK, PEERS, llama_server, model_folder
from benchmarks.processes import OUR_SERVER, Server, server
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.backend.host import default_threads, host_device

SIZE = (1200, 280)  # four tiles, and the whole picture as a fifth


def converted(work: Path, source: Path, stored_type: str) -> list[object]:
    """The flags that name the model and its mmproj, which llama.cpp's converter writes if they are not there yet."""
    model, mmproj = (work / f"{prefix}SmolVLM-{stored_type}.gguf" for prefix in ("", "mmproj-"))
    for path, flags in ((model, []), (mmproj, ["--mmproj"])):
        if not path.exists():
            command = [sys.executable, "convert_hf_to_gguf.py", model_folder("SmolVLM"), *flags]
            subprocess.run([*command, "--outtype", stored_type.lower(), "--outfile", path], cwd=source, check=True)
    return [model, "--mmproj", mmproj, "--ctx-size", 2048]


def request(number: int) -> dict:
    """A picture of a number. No two are alike anywhere, so that no cache helps."""
    picture = Image.new("RGB", SIZE, (255, 255 - number % 50, 255 - number // 50))
    ImageDraw.Draw(picture).text((50, 50), f"Room {number}", fill="black", font_size=160)
    picture.save(file := io.BytesIO(), "JPEG", quality=95)
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    content = [image, {"type": "text", "text": "What does the text say?"}]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0}


def one_round(commands: list[list[object]], number: int, turns: int) -> Iterator[tuple[int, float, bool, int]]:
    """Start both servers afresh. Yield each turn's side, its seconds, whether it read the number, and its tokens."""
    with contextlib.ExitStack() as stack:
        servers: list[Server] = [stack.enter_context(server(*command)) for command in commands]
        for turn in range(1 + turns):
            shown = 100 + 7 * (number * (1 + turns) + turn)
            body = request(shown)
            for side in (0, 1) if (number + turn) % 2 else (1, 0):
                time.sleep(0.05)  # until the other's threads have stopped spinning
                started = time.perf_counter()
                usage = servers[side].ask("/v1/chat/completions", body | {"max_tokens": 1})["usage"]
                seconds = time.perf_counter() - started
                answer = servers[side].ask("/v1/chat/completions", body | {"max_tokens": 12})["choices"][0]["message"]
                if turn:  # the first picture loads the tower
                    yield side, seconds, str(shown) in answer["content"], usage["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    peer = llama_server(arguments.work)
    source = next(peer.parents[2].glob("*/vendor/llama.cpp"))
    rows = []
    for stored_type in ("F16", "Q8_0"):
        flags = converted(arguments.work.resolve(), source, stored_type)
        commands = [[*OUR_SERVER, *flags], [peer, "--model", *flags]]
        turns = [turn for number in range(arguments.rounds) for turn in one_round(commands, number, arguments.turns)]
        ours, theirs = (list(zip(*(turn[1:] for turn in turns if turn[0] == side), strict=True)) for side in (0, 1))
        cells = [
            f"{statistics.median(x[0]):.2f} s; {x[2][0]} tokens; {sum(x[1])} of {len(x[1])} read"
            for x in (ours, theirs)
        ]
        rows.append([stored_type, *cells, Ratio.of(theirs[0], ours[0])])
    setting = f"{host_device(priority=0).name}, {default_threads()} threads; llama-server from `{PEERS['llama.cpp']}`."
    publish(
        "images.md", "speed", f"{setting}\n\n{table(['Files', 'runtime-core', 'llama-server', 'Times as fast'], rows)}"
    )


main()
