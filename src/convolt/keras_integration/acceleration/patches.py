"""The patches that run Keras's steps on the engine. They pass through if Convolt is disabled."""

from collections.abc import Iterator
from functools import partial

import keras
from keras.src.backend.jax.trainer import JAXEpochIterator, Trainer
from keras.src.callbacks import CallbackList
from keras.src.initializers import random_initializers
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.trainers import trainer

from convolt import engine
from convolt.keras_integration.acceleration import initializers, jit_support, trainer_wrappers
from convolt.keras_integration.acceleration.step_rewriting import wrap_forward_pass
from convolt.keras_integration.patch_registry import Patch, PatchFeature, Wrap, declare_patches
from convolt.keras_integration.tensor_attributes import copy_attributes_to_primals


@declare_patches(PatchFeature.ACCELERATION)
def patches() -> Iterator[Patch]:
    for owner, name in ((keras.Layer, "stateless_call"), (Trainer, "compute_loss_and_updates")):
        yield Wrap(owner, name, wrap_forward_pass)
        yield Wrap(owner, name, copy_attributes_to_primals)
    wrap_update = partial(wrap_forward_pass, accelerate=engine.accelerate_update)
    yield Wrap(BaseOptimizer, "stateless_apply", wrap_update)

    # On the base class: Keras takes any other `compile` for a custom one, and will not load it.
    yield Wrap(trainer.BaseTrainer, "compile", trainer_wrappers.wrap_compile)
    yield Wrap(Trainer, "_make_function", trainer_wrappers.wrap_make_function)
    yield Wrap(Trainer, "_get_jax_state", trainer_wrappers.wrap_get_jax_state)
    yield Wrap(Trainer, "state_sync", trainer_wrappers.wrap_state_sync)
    yield Wrap(Trainer, "fit", trainer_wrappers.wrap_fit)
    yield Wrap(Trainer, "predict_on_batch", trainer_wrappers.wrap_predict_on_batch)
    modes = {"train_on_batch": "train", "evaluate": "test", "test_on_batch": "test"}
    for name, mode in (modes | {"predict": "predict"}).items():
        yield Wrap(Trainer, name, partial(trainer_wrappers.wrap_trainer_method, mode))
    yield Wrap(CallbackList, "_on_begin", trainer_wrappers.wrap_on_begin)
    for mode in ("train", "test", "predict"):
        for event in ("begin", "end"):
            yield Wrap(CallbackList, f"on_{mode}_batch_{event}", trainer_wrappers.wrap_batch_hook)
    yield Wrap(JAXEpochIterator, "_enumerate_iterator", trainer_wrappers.wrap_enumerate_iterator)

    yield Wrap(keras.layers.RandomCrop, "_random_crop", jit_support.wrap_random_crop)
    yield Wrap(trainer, "model_supports_jit", jit_support.wrap_model_supports_jit)
    yield Wrap(trainer.BaseTrainer, "compile", jit_support.record_jit_request)
    yield Wrap(trainer.BaseTrainer, "compile_from_config", jit_support.resolve_saved_jit_compile)

    for value, initializer in enumerate((keras.initializers.Zeros, keras.initializers.Ones)):
        yield Wrap(initializer, "__call__", partial(initializers.wrap_constant_initializer, value))
    yield Wrap(random_initializers, "random", initializers.wrap_random_module)
