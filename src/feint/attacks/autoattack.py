"""AutoAttack, the field's standard ensemble, for results that must follow that protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Annotated, ClassVar, Literal

from feint.attacks.black_box.square import (
    PAPER_QUERIES,
    Queries,
    describe_square,
    run_square_attack,
)
from feint.attacks.gradient.apgd import run_apgd
from feint.attacks.minimal.fab import run_fab
from feint.attacks.target_selection import count_targets, iterate_ranked_targets
from feint.core import criteria
from feint.core.attack import BoundedAttack
from feint.core.batch import Batch
from feint.core.driver import SearchDriver
from feint.core.fields import Steps
from feint.core.progress import AttackRecord

Version = Literal["standard", "rand"]

_TARGET_COUNT = 9
_L1_RESTARTS = _L1_TARGET_COUNT = 5
_EOT_SAMPLES = 20


@dataclass(frozen=True, kw_only=True)
class AutoAttack(BoundedAttack):
    """APGD, targeted APGD, targeted FAB and Square, each on the images that are still robust.

    Croce and Hein, 2020 (<https://arxiv.org/abs/2003.01690>), and for L1, 2021
    (<https://arxiv.org/abs/2103.01208>). Other values of `steps` or `queries` leave the protocol.

    | Version | Attacks |
    |---|---|
    | `"standard"` | APGD with cross-entropy, APGD with DLR and FAB toward 9 targets, Square |
    | `"standard"`, L1 | 5 runs of the first and 5 targets in the second, all with three radii |
    | `"rand"` | APGD with cross-entropy, then with DLR, with gradients averaged over 20 draws |

    Unlike `Square` alone, its Square stage has the paper's schedule and runs in float32.

    Departures from the paper:

    - Targets after the first run in one batch, so that the last images still fill it.
    - With `targets` or a top-k goal, one run toward that goal replaces the targeted runs.
    - It prints no warnings. Zero gradients leave an image undecided, and a stochastic model is
      judged by a majority vote.

    Example:
        >>> result = attacks.AutoAttack(eps=0.1)(model, images, labels)
        >>> result.success_rate
        1.0
    """

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")

    version: Annotated[Version, 'Use "rand" for a stochastic model.'] = "standard"
    steps: Steps = 100
    queries: Queries = 5000

    @property
    def max_passes(self) -> int:
        if self.version == "rand":
            return 2 * self.steps
        return (1 + 3 * _TARGET_COUNT) * self.steps + self.queries

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        driver.eot_samples = _EOT_SAMPLES if self.version == "rand" else 1
        stages, run_indices = self._list_stages(driver, batch), count()
        for name, (record, runs) in stages.items():
            if not (batch := driver.select_active(batch)):
                return
            pass_count = (record.steps or 0) * len(runs)
            with driver.record_stage(name, len(batch), pass_count, 1 / len(stages), record):
                for run in runs:
                    if batch := driver.select_active(batch):
                        run(driver, batch.fork(next(run_indices)))

    def _list_stages(
        self, driver: SearchDriver, batch: Batch
    ) -> dict[str, tuple[AttackRecord, Sequence[Callable[[SearchDriver, Batch], object]]]]:
        """Return the record and the runs of each stage, by name."""
        is_l1, steps = self.norm == "l1", self.steps
        apgd = partial(run_apgd, steps=steps, three_radii=is_l1 and self.version == "standard")
        untargeted = partial(apgd, loss=criteria.log_odds_loss)
        if self.version == "rand":
            dlr_run = partial(apgd, loss=criteria.dlr_loss)
            return {
                "APGD-CE": (AttackRecord("apgd", "ce", steps), [untargeted]),
                "APGD-DLR": (AttackRecord("apgd", "dlr", steps), [dlr_run]),
            }

        def run_targeted(driver: SearchDriver, batch: Batch, ranks: range) -> None:
            for targeted_batch in iterate_ranked_targets(driver, batch, ranks):
                apgd(driver, targeted_batch, criteria.dlr_loss)

        restarts, rank_count = (_L1_RESTARTS, _L1_TARGET_COUNT) if is_l1 else (1, _TARGET_COUNT)
        apgd_targets = count_targets(driver, batch, rank_count)
        fab_targets = count_targets(driver, batch, _TARGET_COUNT)
        return {
            "APGD-CE": (AttackRecord("apgd", "ce", steps, restarts), [untargeted] * restarts),
            "APGD-T": (
                AttackRecord("apgd", "dlr", steps, targets=apgd_targets),
                # The first target gives most of the successes.
                [partial(run_targeted, ranks=ranks) for ranks in (range(1), range(1, rank_count))],
            ),
            "FAB-T": (
                AttackRecord("fab", "target margin", steps, targets=fab_targets),
                [partial(run_fab, steps=steps, rivals=_TARGET_COUNT)],
            ),
            "Square": (
                describe_square(batch, self.queries),
                [partial(run_square_attack, queries=self.queries, horizon=PAPER_QUERIES)],
            ),
        }
