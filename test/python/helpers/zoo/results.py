"""What became of an architecture, and the file that keeps it."""

import enum
import json
from dataclasses import asdict, dataclass, field


class Outcome(enum.StrEnum):
    """From the best to the worst."""

    WHOLE = "whole"
    EAGER = "eager"
    # It has not been tried on the ranks.
    RUNS = "runs"
    DOES_NOT_RUN = "does-not-run"
    ERROR = "error"
    # An exception that is not ours, a dead rank or a hang.
    CRASH = "crash"
    WRONG = "wrong"


@dataclass
class Result:
    name: str
    outcome: Outcome = Outcome.RUNS
    detail: str = ""
    traceback: str = ""
    # Why `generate` fails on one device, if it does. Only training is compared then.
    no_generation: str = ""
    plan: str = ""
    # The share of the parameters that is sharded.
    sharded: float = 0.0
    # The largest error of a tensor, as a share of its largest element.
    error: float = 0.0
    compilations: int = 0
    eager_modules: dict[str, str] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def kind(self):
        return self.name.partition("/")[0]

    @property
    def model_type(self):
        return self.name.partition("/")[2]

    def save(self, folder):
        path = folder / f"{self.name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1))

    @staticmethod
    def load(folder, name):
        if not (path := folder / f"{name}.json").exists():
            return None
        fields = json.loads(path.read_text())
        return Result(**fields | {"outcome": Outcome(fields["outcome"])})

    def __str__(self):
        why = self.detail or next(iter(self.eager_modules.values()), "") or self.no_generation
        return f"{self.name}: {self.outcome} {' '.join(why.split())[-240:]}".rstrip()
