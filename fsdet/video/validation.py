"""Validation episodes on the base sets, by which a checkpoint is selected."""

from collections.abc import Sequence
from statistics import fmean

from fsdet.engine.runtime import Runtime
from fsdet.episodic.classification import count_correct_queries
from fsdet.episodic.sampling import Episode
from fsdet.utils.errors import UserError
from fsdet.video.data.dataset import VerifiedClips, list_classes
from fsdet.video.data.train_splits import MIN_CLASSES, HoldOut
from fsdet.video.embedding import EncodedClips
from fsdet.video.episodes import Protocol
from fsdet.video.methods.method import EpisodicSettings, Method, Settings

ValidationSets = list[tuple[VerifiedClips, list[Episode]]]


def plan_hold_out(method_class: type[Method], settings: Settings) -> HoldOut | None:
    """Return how `method_class` with `settings` holds out validation classes, if it does."""
    if not (method_class.is_trainable and settings.hold_out and settings.validation_episodes):
        return None
    min_training_classes = settings.ways if isinstance(settings, EpisodicSettings) else MIN_CLASSES
    return HoldOut(min_training_classes, settings.shots, settings.seed)


def build_validation_sets(subsets: Sequence[VerifiedClips], settings: Settings) -> ValidationSets:
    """Return each of `subsets` with its episodes, or nothing if `settings` asks for none."""
    if not settings.validation_episodes:
        return []
    validation_sets = []
    for subset in subsets:
        ways = min(settings.ways, len(list_classes(subset.clips)))
        protocol = Protocol(ways, settings.shots, 1, settings.validation_episodes, settings.seed)
        try:
            validation_sets.append((subset, list(protocol.build_sampler(subset))))
        except UserError as error:
            raise UserError(f"For validation: {error} Or set validation_episodes=0.") from error
    return validation_sets


class Validator:
    """Evaluates `model` on `validation_sets`. All ranks must construct it."""

    def __init__(self, model: Method, validation_sets: ValidationSets, runtime: Runtime) -> None:
        self.model = model
        self.sets = [
            (EncodedClips(model, subset, runtime), episodes) for subset, episodes in validation_sets
        ]
        for encoded_clips, _ in self.sets:
            encoded_clips.fill_cache()

    def compute_accuracy(self) -> float:
        """Return the mean accuracy over the sets with the current weights, in percent."""
        accuracies = []
        for encoded_clips, episodes in self.sets:
            embeddings = encoded_clips.compute_embeddings()
            classes = list_classes(encoded_clips.subset.clips)
            counts = count_correct_queries(self.model, embeddings, episodes, classes, "Validating")
            accuracies.append(counts.compute_micro_average().value or 0)
        return fmean(accuracies)
