"""Scores a paragraph with DistilGPT-2, with PyTorch's LayerNorm and with normkit's."""

import contextlib
import statistics
import sys
import time
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import normkit.torch

MODEL = "distilbert/distilgpt2"
ROUNDS = 20
PARAGRAPH = """The harbour was quiet before dawn. A few boats had already gone out, and their lights
moved slowly along the edge of the bay. On the quay, an old man was mending a net that he had mended
many times before. He knew that the weather would turn by noon, because the gulls had come inland
and the air smelled of rain. When his granddaughter came down the hill with bread and coffee, he
showed her how to tie the knot again, and this time she got it right. They sat together on an
upturned crate and watched the sun come up over the water.""".replace("\n", " ")


@dataclass
class Record:
    loss: float = 0
    calls: int = 0
    norm_seconds: list[float] = field(default_factory=list)
    model_seconds: list[float] = field(default_factory=list)


class NormTimer:
    """Adds up the time that a model spends in its LayerNorms."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.seconds = 0.0
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.register_forward_pre_hook(self.start)
                module.register_forward_hook(self.stop)

    def start(self, *_: object) -> None:
        self.seconds -= time.perf_counter()

    def stop(self, *_: object) -> None:
        self.seconds += time.perf_counter()


@torch.inference_mode()
def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(PARAGRAPH, return_tensors="pt").input_ids
    timer = NormTimer(model)

    records = {"PyTorch": Record(), "normkit": Record()}
    for round_ in range(ROUNDS):
        for name, record in sorted(records.items(), reverse=round_ % 2 == 1):
            with normkit.torch.enable() if name == "normkit" else contextlib.nullcontext():
                calls = normkit.torch.call_counts()["layer_norm"]
                timer.seconds, start = 0, time.perf_counter()
                record.loss = model(tokens, labels=tokens).loss.item()
                record.model_seconds.append(time.perf_counter() - start)
                record.norm_seconds.append(timer.seconds)
                record.calls = normkit.torch.call_counts()["layer_norm"] - calls

    print(f"{MODEL} on {tokens.numel()} tokens; medians of {ROUNDS} interleaved rounds")
    print(f"{'':8}{'loss':>10}{'calls to normkit':>18}{'in LayerNorm':>14}{'whole model':>13}")
    for name, record in records.items():
        norm, whole = (
            1e3 * statistics.median(s) for s in (record.norm_seconds, record.model_seconds)
        )
        print(f"{name:8}{record.loss:10.6f}{record.calls:18}{norm:11.2f} ms{whole:10.1f} ms")

    theirs, ours = records.values()
    if ours.calls == 0 or not abs(ours.loss - theirs.loss) < 1e-4:
        sys.exit("normkit was not reached, or changed the loss")


if __name__ == "__main__":
    main()
