"""The limits of one program."""

from dataclasses import dataclass

from loopwright.errors import check_count, check_seconds


@dataclass(frozen=True)
class Limits:
    """The parameters of `CodeMode` that have the same names."""

    max_calls: int
    max_cpu_seconds: float
    max_memory_mb: int
    max_output_chars: int

    def __post_init__(self) -> None:
        check_count("max_calls", self.max_calls)
        check_seconds("max_cpu_seconds", self.max_cpu_seconds)
        check_count("max_memory_mb", self.max_memory_mb)
        check_count("max_output_chars", self.max_output_chars)

    def describe_cpu_limit(self) -> str:
        return f"The program exceeded the limit of {self.max_cpu_seconds:g} s of CPU time."
