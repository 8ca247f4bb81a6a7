"""The search of `evaluate`: a preset or the user's attacks, adapted to the defence."""

from dataclasses import dataclass

from jaxrobust.api import randomness
from jaxrobust.api.adaptation import Adapter
from jaxrobust.api.detector import Evasion
from jaxrobust.api.preflight import gradient_checks
from jaxrobust.api.presets import PRESETS, SMOOTH
from jaxrobust.api.race import Race, guided_attack
from jaxrobust.api.scrutiny import Scrutiny, masking_checks
from jaxrobust.attacks.base import Attack
from jaxrobust.checks.check import Check
from jaxrobust.checks.sample import Sample
from jaxrobust.checks.search import check_convergence, check_eot
from jaxrobust.core.campaign import Campaign
from jaxrobust.models.model import Model
from jaxrobust.objectives.evasion import Evade
from jaxrobust.reports.evaluation import Detection, Randomness
from jaxrobust.transforms.smoothing import can_be_smoothed

_TRIAL_STEPS, _LONG_STEPS = 30, 100
_TRIAL_SAMPLES, _LADDER_SAMPLES = 8, 4


@dataclass(frozen=True)
class Orders:
    """What the user asked for. See `evaluate`."""

    preset: str
    attacks: list[Attack] | None
    adapt: bool
    checks: bool
    strict: bool
    eot_samples: int | None
    surrogate: Model | None


class Search:
    """Runs the orders on a campaign.

    Attributes:
        budget: The effort, in words.
    """

    def __init__(self, campaign: Campaign, orders: Orders) -> None:
        self.campaign, self.orders, self.budget = campaign, orders, "none"
        self._random = campaign.task.model.stochastic or campaign.guide.stochastic
        self._samples = (orders.eot_samples or _TRIAL_SAMPLES) if self._random else 1
        self._noise, self._smooth = (
            0.0,
            orders.adapt and can_be_smoothed(campaign.guide, campaign.rows.x),
        )
        self._evasion = Evasion(campaign) if isinstance(campaign.task.goal, Evade) else None
        self.detection: Detection | None = None
        self.adapter = Adapter(
            campaign,
            orders.adapt,
            lambda: self._attack(_TRIAL_STEPS),
            (lambda guide: gradient_checks(campaign, guide, orders.attacks))
            if orders.checks
            else None,
        )

    def run(self) -> list[Check]:
        """Search, and give the checks."""
        scrutiny = Scrutiny(self._search, self._check if self.orders.checks else None)
        checks = scrutiny.run(self.campaign, self.adapter)
        if self._evasion is not None:
            self.detection = self._evasion.trade_off(self._attack(_LONG_STEPS))
        return checks

    def randomness(self) -> Randomness | None:
        """What one frozen draw would have claimed."""
        if not self.campaign.task.model.stochastic:
            return None
        return randomness.frozen_draw_claim(self.campaign, self._samples, self._noise)

    def _attack(self, steps: int) -> Attack:
        return guided_attack(self.campaign, steps, SMOOTH, self._smooth, self._samples)

    def _search(self, suffix: str) -> None:
        campaign, orders = self.campaign, self.orders
        if self._random:
            self._noise = randomness.measure_noise(campaign)
            self._samples = orders.eot_samples or randomness.samples_for(self._noise)
        if self._evasion is not None and not suffix:
            self._evasion.balance(self._attack(_TRIAL_STEPS))
        if orders.attacks is None:
            race = Race(campaign, PRESETS[orders.preset], self._samples, self._smooth, suffix)
            steps = race.run()
            self.budget = f"the {orders.preset} preset, "
            self.budget += f"in which every survivor had at least {steps} gradient steps"
        else:
            self.budget = f"{len(orders.attacks)} given attack(s)"
            for number, attack in enumerate(orders.attacks, start=1):
                campaign.attack(f"{number}. {attack.name}{suffix}", attack, campaign.survivors)
        self.adapter.follow_up(self._attack(_LONG_STEPS))

    def _check(self, suffix: str) -> list[Check]:
        campaign, strict = self.campaign, self.orders.strict
        full, brief = (
            Sample(campaign, n, strict, suffix)
            for n in (self._samples, min(self._samples, _LADDER_SAMPLES))
        )
        searched = [check_eot(full)] if campaign.task.model.stochastic else []
        searched.append(check_convergence(full))
        return [*masking_checks(brief, self.orders.surrogate), *searched]
