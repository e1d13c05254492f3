"""Byte-level BPE vocabularies for the models that eke writes."""

import json
from dataclasses import dataclass, replace

from gguf import GGUFWriter, TokenType
from gguf.vocab import bytes_to_unicode

from eke.model import hub
from eke.progress import Progress

SAMPLE_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
_START, _END = "<|im_start|>", "<|im_end|>"
_SYMBOLS = bytes_to_unicode()  # the character with which byte-level BPE spells each byte


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    kinds: list[TokenType]
    merges: list[str]
    pre_tokenizer: str = "smollm"
    start: str = _START
    end: str = _END

    def padded(self, size: int) -> "Vocabulary":
        extra = range(len(self.tokens), size)
        return replace(
            self,
            tokens=self.tokens + [f"[PAD{i}]" for i in extra],
            kinds=self.kinds + [TokenType.UNUSED] * len(extra),
        )

    def plain_text(self) -> list[bool]:
        """For each token, whether it is ordinary printable ASCII."""
        printable = {_SYMBOLS[byte] for byte in (0x0A, *range(0x20, 0x7F))}
        return [
            kind == TokenType.NORMAL and printable.issuperset(token)
            for token, kind in zip(self.tokens, self.kinds, strict=True)
        ]

    def write(self, writer: GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.kinds)
        writer.add_token_merges(self.merges)
        writer.add_bos_token_id(self.tokens.index(self.start))
        writer.add_eos_token_id(self.tokens.index(self.end))
        writer.add_add_bos_token(False)


def sample_vocabulary(progress: Progress) -> Vocabulary:
    """Returns SmolLM2's tokenizer, which is a download of 2 MB the first time."""
    return download_vocabulary(SAMPLE_REPO, progress)


def download_vocabulary(repo: str, progress: Progress) -> Vocabulary:
    """The tokens and merges in a repository's tokenizer.json."""
    source = json.loads(hub.download(repo, "tokenizer.json", progress).read_bytes())
    special = {token["content"]: token["id"] for token in source["added_tokens"]}
    ids = source["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    return Vocabulary(
        tokens,
        [TokenType.CONTROL if token in special else TokenType.NORMAL for token in tokens],
        [pair if isinstance(pair, str) else " ".join(pair) for pair in source["model"]["merges"]],
    )


def byte_vocabulary() -> Vocabulary:
    """Has a token for each byte, and one merge, without which llama.cpp would not load it."""
    tokens = [_START, _END, *(_SYMBOLS[byte] for byte in range(256)), "th"]
    return Vocabulary(tokens, [TokenType.CONTROL] * 2 + [TokenType.NORMAL] * 257, ["t h"])
