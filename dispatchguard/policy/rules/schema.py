"""The shape of a rule file. docs/rules.md describes each key."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

FORMAT = 1

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Parameters = dict[str, int | float | list[int | float]]
Action = Literal["cpu", "reject", "upcast", "reinterpret", "contiguous", "chunk", "decompose"]


class Table(Struct, forbid_unknown_fields=True, kw_only=True, eq=False, omit_defaults=True):
    """A TOML table in which a misspelt key is an error."""


class Test(Table):
    """What must hold of a value. Every key given must hold."""

    above: int | float | None = None
    below: int | float | None = None
    one_of: list[Any] | None = None
    none_of: list[Any] | None = None
    given: bool | None = None
    length: Expected | None = None
    # Facts about a tensor:
    dtype: Expected | None = None
    rank: Expected | None = None
    elements: Expected | None = None
    bytes: Expected | None = None
    longest_dim: Expected | None = None
    offset: Expected | None = None
    contiguous: bool | None = None
    on_cpu: bool | None = None
    size: dict[str, Expected] | None = None


Expected = bool | int | float | str | list[Any] | Test


class Example(Table):
    op: Text
    args: dict[str, Any] = field(default_factory=dict)


class Entry(Table, kw_only=True):
    """Anything in a pack that has an id, and so can be ignored, and that may hold for some targets only."""

    id: Text
    reason: Text
    source: str = ""
    torch: str = ""
    macos: str = ""
    chips: list[Text] = field(default_factory=list)


class Rule(Entry, kw_only=True):
    """A `[[rule]]`: which calls the device gets wrong, and what is done in their place."""

    ops: Annotated[list[Text], Meta(min_length=1)]
    action: Action
    dtypes: list[Text] = field(default_factory=list)
    when: dict[str, Expected] = field(default_factory=dict)
    operand: Test | None = None
    result: Test | None = None
    predicate: str = ""
    parameters: Parameters = field(default_factory=dict)
    scope: Literal["always", "eager", "compiled"] = "always"
    example: Example | None = None
    near_miss: Example | None = None


class Limit(Entry, kw_only=True):
    """A bound on the size or rank of the tensors that the device can compute on."""

    max_dimension: Count | None = None
    max_elements: Count | None = None
    max_rank: Count | None = None


class DtypeGap(Entry, kw_only=True):
    """Dtypes that the device cannot compute in."""

    dtypes: Annotated[list[Text], Meta(min_length=1)]
    action: Literal["cpu", "upcast", "reject"] = "cpu"


class Refusal(Entry, kw_only=True):
    """Words of an error with which the device turns a call down, so that the CPU may take it."""

    messages: Annotated[list[Text], Meta(min_length=1)]
    depends_on: Literal["dtypes", "arguments"] = "dtypes"


class Trust(Entry, kw_only=True):
    """Ops that may lose their hooks once they have been checked."""

    ops: list[Text]


class Kernels(Entry, kw_only=True):
    """The ops that a target has kernels for, where there is no dispatch table to ask."""

    ops: Annotated[list[Text], Meta(min_length=1)]
    dtypes: list[Text] = field(default_factory=list)
    max_rank: Count | None = None
    action: ClassVar[Action] = "cpu"


class Pack(Table):
    """A whole rule file."""

    format: int = FORMAT
    description: str = ""
    composites_with_kernels: list[Text] = field(default_factory=list)
    placeholders: list[Text] = field(default_factory=list)
    skips_empty_operands: list[Text] = field(default_factory=list)
    never_retried: list[Text] = field(default_factory=list)
    pure: list[Text] = field(default_factory=list)
    rule: list[Rule] = field(default_factory=list)
    limit: list[Limit] = field(default_factory=list)
    dtype_gap: list[DtypeGap] = field(default_factory=list)
    refusal: list[Refusal] = field(default_factory=list)
    trust: list[Trust] = field(default_factory=list)
    kernels: list[Kernels] = field(default_factory=list)

    def entries(self) -> list[Entry]:
        return [*self.limit, *self.rule, *self.dtype_gap, *self.refusal, *self.trust, *self.kernels]
