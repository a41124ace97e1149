"""Each rank's packs of each step."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from dfm.config.schema import DatasetConfig
from dfm.data.prefetch import ahead
from dfm.data.schedule import Entry, Schedule
from dfm.data.source import Samples, Source
from dfm.data.task_encoder import PackingTaskEncoder, StoredSample
from dfm.errors import UserError
from dfm.grid import Grid
from dfm.pack import Pack


@dataclass(frozen=True)
class Batch:
    """One optimizer step."""

    step: int
    packs: dict[int, Pack]
    """This rank's packs, by their place in the global batch. A pack's place does not depend on the number of ranks."""
    grids: list[Grid]
    """Of every sample in the global batch."""
    names: list[str]
    """Likewise."""


class Loader:
    """`cost` gives the FLOPs of a sample from its tokens. `rank` and `ranks` are data-parallel throughout."""

    def __init__(
        self,
        source: Source,
        config: DatasetConfig,
        *,
        global_batch_size: int,
        seed: int,
        caption_dropout: float,
        cost: Callable[[int], float],
    ) -> None:
        longest = math.prod(source.longest)
        self.pack_tokens = config.task_encoder_seq_length or longest
        if longest > self.pack_tokens:
            samples, number = source.find_longest()
            raise UserError(
                f"sample {samples.name(number)} has {longest} tokens, but a pack holds {self.pack_tokens}; "
                f"raise dataset.task_encoder_seq_length to at least {longest}"
            )
        self._source, self._config, self._cost = source, config, cost
        self._global_batch_size, self._seed, self._caption_dropout = global_batch_size, seed, caption_dropout

    def batches(self, first_step: int, rank: int, ranks: int) -> Iterator[Batch]:
        """Every step from `first_step` on, without end."""
        samples = self._source.train
        encoder = PackingTaskEncoder(
            self.pack_tokens, self._source.empty_text, caption_dropout=self._caption_dropout, seed=self._seed
        )
        steps = enumerate(self._schedule(samples, encoder).steps(first_step), first_step)
        return self._read(steps, samples, encoder, rank, ranks)

    def validation_batches(self, count: int, rank: int, ranks: int) -> Iterator[Batch]:
        """The same batches every time, and no more than cover the held-out split. Repeats fill the last one."""
        samples = self._source.validation
        if not samples:
            return iter(())
        encoder = PackingTaskEncoder(self.pack_tokens, self._source.empty_text)
        schedule = self._schedule(samples, encoder)
        count = min(count, math.ceil(schedule.first_epoch_packs() / self._global_batch_size))
        return self._read(enumerate(islice(schedule.steps(), count), 1), samples, encoder, rank, ranks)

    def _schedule(self, samples: Samples, encoder: PackingTaskEncoder) -> Schedule:
        return Schedule(
            samples.lengths,
            encoder.select_samples_to_pack,
            self._cost,
            pack_tokens=self.pack_tokens,
            step_packs=self._global_batch_size,
            seed=self._seed,
            buffer_size=self._config.packing_buffer_size,
            shares=samples.shares,
        )

    def _read(
        self,
        steps: Iterator[tuple[int, Sequence[list[Entry]]]],
        samples: Samples,
        encoder: PackingTaskEncoder,
        rank: int,
        ranks: int,
    ) -> Iterator[Batch]:
        if self._global_batch_size % ranks:
            raise UserError(
                f"train.global_batch_size is {self._global_batch_size}; "
                f"make it a multiple of the {ranks} data-parallel ranks"
            )

        def read_pack(step: int, place: int, entries: list[Entry]) -> Pack:
            contents = (samples.read(entry.number) for entry in entries)
            stored = (StoredSample(__key__=it.source, __restore_key__=(), content=it) for it in contents)
            return encoder.pack_selected_samples(
                [encoder.encode_sample(sample, (step, place, position)) for position, sample in enumerate(stored)]
            )

        def read_step(planned: tuple[int, Sequence[list[Entry]]]) -> Batch:
            step, packs = planned
            numbers = [entry.number for pack in packs for entry in pack]
            mine = {place: read_pack(step, place, packs[place]) for place in range(rank, len(packs), ranks)}
            return Batch(step, mine, list(map(samples.grid, numbers)), list(map(samples.name, numbers)))

        return ahead(read_step, steps, self._config.num_workers)
