"""For tests of the image front ends: one small render, and a hand on the real pipeline's progress."""

import io
import threading

from PIL import Image

from shohin.image.pipeline import Pipeline
from tests.support.server import eventually

PROMPT = "a red fox"
OPTIONS = {"seed": 7, "steps": 1, "width": 48, "height": 32}
FLAGS = [f"--{name}={value}" for name, value in OPTIONS.items()]


def pixels_of(png):
    image = Image.open(io.BytesIO(png))
    return image.size, image.tobytes()


class Gate:
    """Holds each render at its first report of progress, until it is opened. Steps go on meanwhile."""

    def __init__(self):
        self.begun, self.finished, self.abandoned = [], [], []  # prompts
        self.threads = set()
        self._opened = threading.Event()

    def open(self):
        self._opened.set()

    def wait_until_held(self):
        eventually(lambda: self.begun)

    def render(self, pipeline, prompt, options, progress):
        def held(*report):
            eventually(lambda: self._opened.is_set() or pipeline._resources.give_way())
            progress(*report)

        self.threads.add(threading.current_thread())
        self.begun.append(prompt)
        try:
            outcome = _real_render(pipeline, prompt, options, held)
        except Exception:
            self.abandoned.append(prompt)
            raise
        self.finished.append(prompt)
        return outcome


_real_render = Pipeline.render
