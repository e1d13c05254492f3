"""Works out from a model's header what fits, and where."""

from eke.plan.devices.device import Device, Rig
from eke.plan.devices.survey import survey
from eke.plan.result import Plan
from eke.plan.run import plan

__all__ = ["Device", "Plan", "Rig", "plan", "survey"]
