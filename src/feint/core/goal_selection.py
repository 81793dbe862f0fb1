"""Selects the goal that fits a model, and restores a stored goal."""

from collections.abc import Mapping
from typing import Any

from feint.core.criteria import Goal
from feint.core.embedding import EmbeddingGoal
from feint.core.multi_label import MultiLabelGoal
from feint.core.vector_goal import VectorGoal
from feint.engine.model import MULTI_LABEL, Model, check_single_label
from feint.errors import FeintError

STORABLE_GOALS = (Goal, MultiLabelGoal, EmbeddingGoal)


def resolve_goal(model: Model, goal: Goal | None) -> tuple[Model, Goal]:
    """Return the model and the goal to run. The model's `problem_type` selects the default goal."""
    if not isinstance(goal, Goal | None):
        raise FeintError(f"goal must be a feint.Goal, such as Goal(top_k=5), not {goal!r}.")
    goal = goal or Goal()
    if model.find_problem_type() == MULTI_LABEL and goal == Goal(margin=goal.margin):
        goal = MultiLabelGoal(margin=goal.margin)
    if isinstance(goal, VectorGoal):
        return goal.bind_model(model)
    check_single_label(model, type(goal).__name__ + f"(top_k={goal.top_k})" * (goal.top_k > 1))
    return model, goal


def parse_vector_goal(record: Mapping[str, Any]) -> Goal:
    """Invert `VectorGoal.to_json`."""
    arguments = dict(record)
    goal_classes = {goal_class.kind: goal_class for goal_class in (MultiLabelGoal, EmbeddingGoal)}
    goal: Goal = goal_classes[arguments.pop("kind")](**arguments)
    return goal
