"""The chats that tests/golden/make_vision_goldens.py gives transformers and tests give Shohin."""

from PIL import Image, ImageDraw

from tests.support.vision_files import noise

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEPS = 4  # of greedy decoding, whose logits are compared
SMOLVLM_KEPT = 64  # of its likeliest tokens at each
QWEN_TOKENS = 80  # for a picture
# One is made smaller and one larger. Text lies between them, and a page ends inside each.
PARTS = ["the first ", noise(530, 220, 1), " and then ", noise(45, 100, 2), "hello?"]
SHAPES = [(1, 1), (31, 17), (16, 48), (80, 112), (640, 480), (1000, 999), (1, 150), (4032, 3024), (700, 2900)]


def circle(colour, size=(640, 160)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) * 0.4, fill=colour)
    return image


SMOLVLM_PARTS = [circle("red"), "What colour is the circle?"]


def asking(*parts):
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return [{"role": "user", "content": content}]
