"""Decode on the CPU without Python in the way: one compiled call takes all of a step's tokens through the model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.hardware import jit
from qworkbench.inference.cached_forward import TOKENS_PER_PASS, CachedForward
from qworkbench.inference.cpu_program import ModelProgram, Unsupported, linear_of
from qworkbench.inference.decoder import Decoder, Feed, Slot, cache_shape
from qworkbench.kernels.cpu.attention import PAGE
from qworkbench.kernels.cpu.products import row_reader
from qworkbench.kernels.cpu.program import MOST_ROWS, aligned_zeros
from qworkbench.kernels.tiles import TILE
from qworkbench.layers.embeddings import Lookup, PackedHead
from qworkbench.layers.packed_linear import packed_layers

# With fewer weights than this for each thread in a block, threads would spend their time waiting for each other.
WEIGHTS_PER_THREAD = 2**17
SHORT_PROMPT = 32  # tokens, for which Python's time outweighs any product's


class _Pages:
    """One sequence's cache, as `kernels.cpu.attention` lays it out. `table` has each page's address."""

    def __init__(self, blocks: int, kv_heads: int, head_size: int) -> None:
        self._size, self._shape = head_size, (blocks, kv_heads, 2, PAGE * (head_size + -head_size % TILE))
        self._pages: list[np.ndarray] = []
        self.table = np.zeros(0, np.int64)

    def reserve(self, length: int) -> None:
        while len(self._pages) * PAGE < length:
            self._pages.append(aligned_zeros(self._shape, np.float32))
            self.table = np.append(self.table, self._pages[-1].ctypes.data)

    def store(self, start: int, block: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A `Store` for a pass over the tokens from `start` on."""
        end, keys, values = start + key.shape[2], [], []
        for first, page in zip(range(0, end, PAGE), self._pages, strict=False):
            held = torch.from_numpy(page[block])
            keys.append(held[None, :, 0].unflatten(-1, (-1, PAGE)).mT[..., : self._size])
            values.append(held[None, :, 1].unflatten(-1, (PAGE, -1))[..., : self._size])
            if (low := max(first, start)) < (high := min(first + PAGE, end)):
                keys[-1][:, :, low - first : high - first] = key[:, :, low - start : high - start]
                values[-1][:, :, low - first : high - first] = value[:, :, low - start : high - start]
        return torch.cat(keys, 2)[:, :, :end].to(key.dtype), torch.cat(values, 2)[:, :, :end].to(key.dtype)


class FusedDecoder(Decoder):
    path = "fused"

    @staticmethod
    def obstacle(model: PreTrainedModel) -> str | None:
        try:
            ModelProgram(model)
        except Unsupported as reason:
            return str(reason)
        except AttributeError:
            return "some of its modules are not those of its family"
        return None

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        processor, config = jit.this_processor(), model.config.get_text_config()
        self.note = f"One compiled call for each step, with {processor.instructions} kernels."
        self._written, self._own_forward = ModelProgram(model), CachedForward(model)
        self._embed, self._shape = _embedder(model.get_input_embeddings()), cache_shape(model)
        self._most_threads = max(1, 3 * config.hidden_size * config.intermediate_size // WEIGHTS_PER_THREAD)
        self._embedding_factor = getattr(config, "embedding_multiplier", 1)
        # A model with a vision tower reads neither of these from its text's config.
        self._cap = getattr(model.config, "final_logit_softcapping", None)
        self._logits_divisor = getattr(model.config, "logits_scaling", 1)
        self._turns: dict[str | None, np.ndarray] = {}
        # On many rows, the layers' own products are faster for floats and lattices, on matrix units, and where our
        # kernels are only portable.
        self._reads_prompts = (
            {layer.scheme.kind.dim for layer in packed_layers(model.get_decoder().layers).values()} == {1}
            and processor.instructions != "portable"
            and "amx-bf16" not in processor.features
        )
        self.chunk = 64 if self._reads_prompts else 256

    def open(self) -> Slot:
        return Slot(cache=_Pages(*self._shape))

    def cache_bytes(self, lengths: Sequence[int]) -> int:
        paged = [length + -length % PAGE for length in lengths]
        return super().cache_bytes(paged) * 4 // self.model.dtype.itemsize

    @torch.no_grad()
    def _forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        found: dict[Slot, Tensor] = {}
        rows: list[tuple[int, tuple[int, int], Slot | None]] = []  # a token, its place, and who wants its logits
        for slot, tokens in feeds:
            known = len(slot.tokens)
            slot.cache.reserve(known + len(tokens))
            if len(tokens) > SHORT_PROMPT and not self._reads_prompts:
                found[slot] = self._read(slot.cache, known, tokens)
                continue
            table, last = slot.cache.table.ctypes.data, len(tokens) - 1
            rows += [(token, (known + i, table), slot if i == last else None) for i, token in enumerate(tokens)]
        for start in range(0, len(rows), MOST_ROWS):
            ids, places, slots = zip(*rows[start : start + MOST_ROWS], strict=True)
            wanted = {slot: row for row, slot in enumerate(slots) if slot}
            logits = self._run(ids, places, list(wanted.values()))
            kept = logits.copy() if len(rows) > MOST_ROWS else logits  # the next run overwrites them
            found |= {slot: torch.from_numpy(own[None]) for slot, own in zip(wanted, kept, strict=True)}
        return [found[slot] for slot, _ in feeds]

    def _run(self, ids: Sequence[int], places: Sequence[tuple[int, int]], wanted: list[int]) -> np.ndarray:
        written, positions = self._written, [position for position, _ in places]
        stream = written.stream.array[: len(ids), : written.stream.width]
        self._embed(ids, stream)
        if self._embedding_factor != 1:
            stream *= self._embedding_factor
        for kind, turns in written.turns.items():
            turns[: len(ids)] = self._rope(kind, max(positions) + 1)[positions]
        written.program.run(places, wanted, min(torch.get_num_threads(), self._most_threads))
        logits = written.logits.array[: len(wanted), : written.logits.width]
        if self._cap:
            torch.from_numpy(logits).div_(self._cap).tanh_().mul_(self._cap)
        return logits if self._logits_divisor == 1 else logits / np.float32(self._logits_divisor)

    def _rope(self, kind: str | None, length: int) -> np.ndarray:
        """For at least so many positions. It is the model's own rope, so that every way of scaling it is right."""
        while len(table := self._turns.get(kind, ())) < length:
            positions = torch.arange(len(table), len(table) + 1024, device="cpu")[None]
            rope, like = self._own_forward.model.get_decoder().rotary_emb, torch.empty(0, dtype=torch.float32)
            halves = [each[0].chunk(2, -1)[0] for each in rope(like, positions, *[kind] * bool(kind))]
            self._turns[kind] = np.vstack([*[table] * bool(len(table)), torch.cat(halves, -1).numpy()])
        return self._turns[kind]

    def _read(self, pages: _Pages, known: int, tokens: Sequence[int]) -> Tensor:
        for start in range(known, known + len(tokens), TOKENS_PER_PASS):
            ids = torch.tensor([tokens[start - known :][:TOKENS_PER_PASS]], device="cpu")
            positions = torch.arange(start, start + ids.shape[1], device="cpu")[None]
            logits = self._own_forward(ids, positions, partial(pages.store, start))
        return logits


def _embedder(embeddings: nn.Module) -> Callable[[Sequence[int], np.ndarray], None]:
    """It writes the embeddings of some ids into an array."""

    def plain(ids: Sequence[int], out: np.ndarray) -> None:
        out[:] = embeddings(torch.tensor(ids, device="cpu")).float().numpy()

    if not (isinstance(embeddings, Lookup) and isinstance(embeddings.table, PackedHead)):
        return plain
    try:
        tiles: Any = linear_of(embeddings.table).weight
    except Unsupported:
        return plain
    read, scale = row_reader(tiles), 1.0 if embeddings.scale is None else float(embeddings.scale)

    def packed(ids: Sequence[int], out: np.ndarray) -> None:
        for token, row in zip(ids, out, strict=True):
            np.multiply(read(token), scale, out=row)

    return packed
