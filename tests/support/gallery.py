"""A callback that logs one of each kind of media, whose content tells its step."""

import json

import torch

import evenstep

LOGGING = "+callbacks.gallery._target_=tests.support.gallery.Gallery"
NAMES = {"image": "../../faces/a b", "text": "/notes", "histogram": "weights/first"}
MARKUP = "</script><b>*naïve*</b>\n\n# step "


class Gallery(evenstep.Callback):
    def after_step(self, run):
        if run.step % 4 == 0:
            pixels = torch.full((3, 6, 8), run.step, dtype=torch.uint8)
            run.log(NAMES["image"], evenstep.Image(pixels, f"<i>{run.step}</i>"))
            run.log(NAMES["text"], evenstep.Text(f"{MARKUP}{run.step}"))
            run.log(NAMES["histogram"], evenstep.Histogram(torch.arange(run.step), bins=2))
            run.log("sharpness", 1 / run.step)
            run.log("norms/layers.0/weight", run.step)


def entries(run):
    return list(map(json.loads, (run.path / "media/index.jsonl").read_text().splitlines()))


def expected(last=20):
    return [(step, kind) for step in range(4, last + 1, 4) for kind in NAMES]
