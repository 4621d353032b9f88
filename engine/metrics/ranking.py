"""Which checkpoint is the best, and when a run has collapsed, from the scores taken while it trains."""

from ganforge.metrics.class_monitor import ClassScore
from ganforge.metrics.monitor import Score
from ganforge.metrics.pair_monitor import PairScore

AnyScore = Score | PairScore | ClassScore

# The score wanders while the pictures still improve, but a collapse multiplies it.
# So the best is the latest that is not clearly worse than the lowest: by a factor, and by an amount.
FACTOR, AMOUNT = 2.0, 0.1
# A generator's contrast wanders too, and where the data has little, too much of it can triple the distance
# while the pictures improve. That raises their variety, which a collapse lowers, so it gets a wider margin.
VARIED, VARIED_FACTOR, VARIED_AMOUNT = 0.5, 4.0, 1.0
PAIR_FACTOR = 1.03  # the error on held-out pairs is steady, and creeps up as the rest are learned by heart
MOST_REDRAWN = 0.01  # of the samples of the best
SAMENESS = 0.2  # of the data's variety


def _collapsed(score: AnyScore, lowest: float) -> bool:
    if isinstance(score, Score) and score.variety < SAMENESS and score.distance > lowest + AMOUNT:
        return True  # in pretrained features, even one picture over and over may not double the distance
    varied = isinstance(score, Score) and score.variety >= VARIED
    factor, amount = (VARIED_FACTOR, VARIED_AMOUNT) if varied else (FACTOR, AMOUNT)
    return not score.distance <= max(factor * lowest, lowest + amount)


def _redraws(score: AnyScore) -> bool:
    return isinstance(score, Score) and score.redrawn > MOST_REDRAWN


def is_best(score: AnyScore, lowest: float | None, best_redrawn: float = 1.0) -> bool:
    """A model that redraws its training images never replaces one that was found not to."""
    if _redraws(score) and best_redrawn <= MOST_REDRAWN:
        return False
    if lowest is None:
        return True
    return (
        score.distance <= PAIR_FACTOR * lowest
        if isinstance(score, PairScore)
        else not _collapsed(score, lowest)
    )


def collapse(
    score: AnyScore, lowest: float | None, best: int, finished: bool, best_redrawn: float = 1.0
) -> str | None:
    """Returns a warning, if one is due. Little variety is normal early on, so it counts only at the end."""
    if isinstance(score, Score) and _redraws(score):
        return f"{score.redrawn:.0%} of the samples redraw a training image. " + (
            f"Commands use the best checkpoint, step {best:,}, from before that."
            if best_redrawn <= MOST_REDRAWN
            else "No checkpoint is free of that: train on more images before you share this model."
        )
    if isinstance(score, ClassScore):
        if lowest is not None and _collapsed(score, lowest):
            return (
                f"The error on the labelled images has risen to {score.distance:.0%}. "
                f"Commands use the best checkpoint, step {best:,}."
            )
        few = "Most images are put in a few of the classes. If that is wrong, train longer or add labels."
        return few if finished and score.variety < SAMENESS else None
    if lowest is not None and _collapsed(score, lowest):
        return (
            f"Quality has collapsed: the samples are {score.distance / max(lowest, 1e-9):.1f} times as far "
            f"from the data as they have been. Commands use the best checkpoint, step {best:,}."
        )
    if finished and score.variety < SAMENESS:
        return (
            f"The samples have {score.variety:.0%} of the data's variety: the run is too short, or has "
            "collapsed. If more time does not help, train again with a lower lr_g and lr_d."
        )
    return None
