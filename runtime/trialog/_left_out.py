"""Says what to use in place of each name of Determined's that trialog leaves out."""

import sys
from collections.abc import Sequence
from types import ModuleType

_RUN = (
    "Run the class with `trialog run CONFIG` or trialog.run, or drive it by trialog.open_runtime."
)
_WEIGHTS = "Read a trial's weights with trialog.load_weights, or write them with `trialog export`."
_CONTEXT = "Ask the trial's context, or trialog.get_context() in a script."
_SCRIPT = "Mark a script's loop with trialog.batches, and report with trialog.log."
_CLASS = "Derive the trial from trialog.pytorch.PyTorchTrial."
_RANKS = "Set resources.slots_per_trial, and trialog starts the ranks."
_WRITER = "Write through context.get_tensorboard_writer(), or under context.get_output_dir()."

_ADVICE = {
    "trialog": {
        "experimental": f"{_RUN} Read its results with trialog.read and trialog.load_weights.",
        "core": _SCRIPT,
        "get_cluster_info ClusterInfo TrialInfo ResourcesInfo RendezvousInfo EnvContext": _CONTEXT,
        "ExperimentConfig": "Use trialog.Config, or context.get_experiment_config() in a trial.",
        "LegacyTrial": _CLASS,
        "TrialController": _RUN,
        "LOG_FORMAT": "Give logging a format of your own. The output goes to logs/worker.log.",
        "import_from_path load": _WEIGHTS,
        "errors": "Catch trialog.TrialogError, or raise trialog.InvalidHP.",
        "horovod launch": _RANKS,
        "keras estimator": f"{_CLASS} It can train a Keras 3 model on the torch backend.",
        "lightning transformers": "Run the script as it is, with `trialog run SCRIPT`.",
        "searcher": "Write a scheduler on trialog.open_runtime, or use trialog.tune.",
        "common util": "Copy the helpers that you need into your project.",
    },
    "trialog.pytorch": {
        "Trainer init": _RUN,
        "Batch Epoch TrainUnit": "Give lengths in the config, such as max_length: {epochs: 3}.",
        "load_trial_from_checkpoint_path CheckpointLoadContext": _WEIGHTS,
        "adapt_batch_sampler": "Use the sampler as it is: trialog repeats, shards and skips it.",
        "PyTorchExperimentalContext": "Use context.experimental.",
        "deepspeed": f"{_CLASS} {_RANKS}",
        "lightning": "Run a Lightning script as it is, with `trialog run SCRIPT`.",
        "experimental": f"{_WEIGHTS} Then run inference in a script of your own.",
        "reset_parameters": "Remove the call: the build is seeded, so all workers start alike.",
    },
    "context": {
        "get_tensorboard_path": _WRITER,
        "get_enable_tensorboard_logging set_enable_tensorboard_logging": (
            "Remove the call. The config's key `track` sends metrics to TensorBoard."
        ),
        "autocast_forward_pass": "Set optimizations.precision, or call experimental.use_amp().",
        "reset_reducers reduce_metrics run_cross_slot_reduction": (
            "Remove the call: trialog resets and reduces what wrap_reducer was given."
        ),
        "get_model get_optimizer get_lr_scheduler": (
            "Keep what the wrap_ methods return, or use models, optimizers and lr_schedulers."
        ),
        "env": "Use get_experiment_config(), get_hparams() and get_trial_id().",
    },
    "context.distributed": {
        "get_num_agents": "Use get_cross_size().",
        "gather_local allgather_local broadcast_local": (
            "Use allgather((get_cross_rank(), value)), and keep the values of this machine."
        ),
    },
}


def explanation(owner: str, name: str) -> str | None:
    """The error message for a name that is left out of `owner`, or None for any other name."""
    for names, advice in _ADVICE.get(owner, {}).items():
        if name in names.split():
            return f"{owner} has no {name}, which is Determined's. {advice}"
    return None


def not_in_module(module: str, name: str) -> Exception:
    """The error for a module's `__getattr__` to raise. Call this directly from there."""
    message, asker = explanation(module, name), sys._getframe(1).f_back
    # `from module import name` would discard the message of an AttributeError.
    if message and asker and asker.f_code.co_name == "_handle_fromlist":
        return ImportError(message)
    return AttributeError(message or f"module {module!r} has no attribute {name!r}")


class SubmoduleExplainer:
    """The last finder of a worker. It says what to use for a submodule that is left out."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> None:
        package, _, member = name.rpartition(".")
        if package.startswith("trialog") and (message := explanation(package, member)):
            raise ModuleNotFoundError(message, name=name)
