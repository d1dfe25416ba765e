"""The order of the substeps within one training step."""

from dataclasses import dataclass

from datapipe._core.checks import check_int

DISCRIMINATOR = "discriminator"
GENERATOR = "generator"
JOINT = "joint"


@dataclass(frozen=True)
class Schedule:
    """How many times each network is updated in a step, in the order that TF-GAN uses on TPUs.

    Each substep takes its own slice of the batch and sees the weights that the one before left.

    Args:
        discriminator: Substeps of the discriminator; 0 for a model without one.
        generator: Substeps of the generator.
        joint: Pair the substeps up as far as they go. A pair takes both gradients from one forward pass,
            which saves a pass but lets the generator see a discriminator that is one update old.

    Example:
        Schedule(discriminator=3, joint=True).substeps  # ("joint", "discriminator", "discriminator")
    """

    discriminator: int = 1
    generator: int = 1
    joint: bool = False

    def __post_init__(self) -> None:
        check_int("The number of discriminator substeps", self.discriminator, minimum=0)
        check_int("The number of generator substeps", self.generator, minimum=0 if self.discriminator else 1)

    @property
    def substeps(self) -> tuple[str, ...]:
        """The kind of each substep: the joint ones, then the discriminator's, then the generator's."""
        pairs = min(self.discriminator, self.generator) if self.joint else 0
        return (
            (JOINT,) * pairs
            + (DISCRIMINATOR,) * (self.discriminator - pairs)
            + (GENERATOR,) * (self.generator - pairs)
        )


def roles(substep: str) -> tuple[str, ...]:
    """The networks whose own substep this is."""
    return (DISCRIMINATOR, GENERATOR) if substep == JOINT else (substep,)
