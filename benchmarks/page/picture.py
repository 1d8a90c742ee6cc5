"""Takes docs/chat-page.png, with a real model's answers."""

import argparse
import io
from pathlib import Path

from PIL import Image

from benchmarks.page.browser import ask, opened
from benchmarks.prepare import DEFAULT_WORK, model_file
from benchmarks.processes import OUR_SERVER, server
from benchmarks.publish import DOCS

EARLIER = ["Name three rivers in Europe.", "Translate 'good morning' into French."]
SHOWN = ["Write a short Python function that tests whether a number is prime. Then explain it in three bullet points."]

parser = argparse.ArgumentParser(prog="python -m benchmarks.page.picture", description=__doc__)
parser.add_argument("--work", type=Path, default=DEFAULT_WORK)
model = model_file(parser.parse_args().work, "1.7B-Q4_0")
command = [*OUR_SERVER, model, "--alias", "SmolLM2-1.7B-Instruct", "--draft", "ngram"]
screen = {"viewport": {"width": 1280, "height": 870}, "device_scale_factor": 1.5}
with server(*command) as running, opened(running, **screen) as page:
    for question in EARLIER:
        ask(page, question)
        page.click("#new")
    for question in SHOWN:
        ask(page, question)
    page.mouse.move(640, 20)
    page.wait_for_timeout(3000)  # for the formatting, and for the figures at rest
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(DOCS / "chat-page.png", optimize=True)
