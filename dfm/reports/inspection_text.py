"""What `dfm inspect` prints."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from rich.filesize import decimal

from dfm.reports.inspection import Facts

type Row = tuple[str, str]

_LISTED = 10


def as_text(facts: Facts) -> str:
    if "parts" in facts:
        return "\n\n".join(map(as_text, facts["parts"]))
    rows = _run(facts) if facts["kind"] == "run" else _dataset(facts)
    return "\n".join(f"{label:<14}{_printable(value)}" for label, value in [(facts["kind"], facts["path"]), *rows])


def _dataset(facts: Facts) -> Iterator[Row]:
    if "share" in facts:
        yield "share", f"{facts['share']:.1%} of the blend's samples"
    yield (
        "samples",
        "{samples:,}: {train:,} train, {val:,} validation; {clips:,} clips, {images:,} images".format(**facts),
    )
    yield "shards", f"{facts['shards']:,}, {decimal(facts['bytes'])}"
    encoders = facts["encoders"]
    yield "VAE", f"{encoders['vae'] or 'unknown'}, {encoders['latent_channels']} channels, {encoders['fps']:g} fps"
    yield "text encoder", f"{encoders['text_encoder'] or 'unknown'}, {encoders['text_width']} channels"
    size = "{samples:,} of {frames} x {height} x {width} (frames, height, width), {tokens:,} tokens"
    yield from _listed("sizes", [size.format(**item) for item in facts["sizes"]])
    spread = "{min:,} to {max:,}, median {median:,}"
    yield "tokens", spread.format(**facts["tokens"])
    yield "text tokens", spread.format(**facts["text_tokens"])
    yield "captions", "{captions:,}, of which {cut_captions:,} were cut at the encoder's limit".format(**facts)
    yield "packs", "{packs:,} an epoch, of {pack_tokens:,} tokens, {pack_fill:.1%} full".format(**facts)
    yield "skipped", f"{len(facts['skipped']):,}"
    yield from _listed("", ["{source}: {reason}".format(**item) for item in facts["skipped"]])


def _run(facts: Facts) -> Iterator[Row]:
    model = "{family}, {num_layers} layers of width {hidden_size}".format(**facts["architecture"])
    yield "model", model + (f", LoRA rank {facts['lora'][0]}" if facts["lora"] else "") + ", EMA" * facts["ema"]
    yield "engine", facts["engine"]
    yield "progress", "step {step:,} of {train_iters:,}, {samples_seen:,} samples seen".format(**facts)
    if facts["last_step"]:
        yield "loss", _loss(facts["last_step"])
        yield "speed", f"{facts['step_time_s']:.3g} s/step, {timedelta(seconds=round(facts['remaining_s']))} to go"
    if facts["validation"]:
        yield "validation", _loss(facts["validation"][-1])
    checkpoints = [f"step {it['step']:,}, {decimal(it['bytes'])}: {it['path']}" for it in facts["checkpoints"]]
    yield from _listed("checkpoints", checkpoints[::-1] or ["none yet"])


def _loss(line: Facts) -> str:
    return ("not finite" if line["loss"] is None else f"{line['loss']:.4f}") + f" at step {line['step']:,}"


def _listed(label: str, items: Sequence[str]) -> Iterator[Row]:
    for place, item in enumerate(items[:_LISTED]):
        yield "" if place else label, item
    if len(items) > _LISTED:
        yield "", f"and {len(items) - _LISTED:,} more, which --json lists"


def _printable(text: str) -> str:
    """A file's name may hold line breaks, terminal escapes or bytes that are not UTF-8."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
