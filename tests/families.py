"""Holds `attn_implementation="pliant"` to `"eager"` on a tiny model of each of transformers' families.

`python tests/families.py [FAMILY ...]` prints a verdict for each family, and the counts.
"""

import collections
import contextlib
import copy
import os
import sys
import warnings
from unittest import mock

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # a few default configurations name a backbone on the hub

import tiny_models
import torch
import transformers
from tiny_models import LENGTH, PADDING

import pliant
from pliant.integrations import transformers as adaptor

MATCHES, MATCHES_SDPA = "matches", "matches SDPA where eager attention does not"
REFUSED, NO_ATTENTION, NO_MODEL = "refused at load", "has no attention", "has no tiny model"
TOLERANCE = 1e-4  # of a tensor's norm


def tensors_in(result):
    if isinstance(result, torch.Tensor):
        return [result] if result.is_floating_point() and result.numel() else []
    if isinstance(result, dict):
        result = [part for name, part in result.items() if "attentions" not in name]  # pliant's come only on request
    return [tensor for part in result for tensor in tensors_in(part)] if isinstance(result, (list, tuple)) else []


def forward(model, inputs):
    with torch.no_grad():
        return tensors_in(model(**inputs))


def padded(inputs, side):
    """Returns the inputs with the second row of text or sound padded, if there is one."""
    lengths = [inputs[name].shape[1] for name in ("input_ids", "input_values", "input_features") if name in inputs]
    if not lengths or lengths[0] == 1:
        return inputs
    is_token = torch.ones(2, lengths[0], dtype=torch.long)
    is_token[1, : PADDING * lengths[0] // LENGTH] = 0
    return inputs | {"attention_mask": is_token if side == "left" else is_token.flip(1)}


def gradients(model, inputs):
    """Returns the outputs and the parameters' gradient. Padding's own outputs are left out, since it may see no key."""
    outputs = tensors_in(model(**padded(inputs, "right")))
    outputs = [torch.cat([x[0], x[1, :-PADDING]]) if x.shape[:2] == (2, LENGTH) else x for x in outputs]
    loss = sum((x.clamp(-1e3, 1e3) * torch.arange(x.numel()).sin().view(x.shape)).sum() for x in outputs)
    parameters = [x for x in model.parameters() if x.requires_grad]
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [*outputs, torch.cat([x.flatten() for x in grads])]


def generation(cache):
    def logits(model, inputs):
        inputs = padded({name: x for name, x in inputs.items() if name != "decoder_input_ids"}, "left")
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        options |= {"pad_token_id": 0, "prefix_allowed_tokens_fn": lambda *_: [5], "disable_compile": True}
        options |= {"decoder_start_token_id": 4} if model.config.is_encoder_decoder else {}
        return list(model.generate(**inputs, **options, cache_implementation=cache).logits)

    return logits


USES = {"forward": forward, "gradients": gradients, "generate": generation(None), "static cache": generation("static")}


def run(use, model, inputs):
    torch.manual_seed(0)  # a few models draw numbers even in evaluation
    return use(model, inputs)


def run_in_float64(use, model, inputs):
    inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    return run(use, copy.deepcopy(model).double(), inputs)


def expected_results(model, inputs):
    """Returns the results of the uses that the eager model supports."""
    results = {}
    for name, use in USES.items():
        with contextlib.suppress(Exception):
            result = run(use, model, inputs)
            if result and not any(x.isnan().any() for x in result):
                results[name] = result
    return results


def eager_model(family, config):
    """Returns the model and inputs that it takes, or raises."""
    torch.manual_seed(0)
    model, problems = tiny_models.build(family, config, "eager"), []
    tiny_models.randomize(model)
    for inputs in tiny_models.input_choices(model):
        try:
            if (outputs := forward(model, inputs)) and not any(x.isnan().any() for x in outputs):
                return model, inputs
        except Exception as error:
            problems.append(error)
    raise problems[0] if problems else LookupError("its inputs are of an unknown kind")


def is_refused(family, config):
    try:
        with torch.device("meta"):
            tiny_models.build(family, config, "pliant")
    except ValueError as error:
        if "pliant" not in str(error):
            raise
        return True
    return False


def difference(got, expected):
    """Returns the largest error as a share of its tensor's norm. Huge entries stand for hidden ones, and are equal."""
    got, expected = ([x.detach().double().clamp(-1e4, 1e4) for x in tensors] for tensors in (got, expected))
    shares = [(x - y).norm() / y[y.abs() < 1e4].norm().clamp(min=1e-30) for x, y in zip(got, expected, strict=True)]
    return torch.stack(shares).max().item()


def twin(family, config, eager, implementation):
    torch.manual_seed(0)
    model = tiny_models.build(family, config, implementation)
    model.load_state_dict(eager.state_dict())
    return model


def error_in(use, ours, other, inputs, expected):
    error = difference(run(use, ours, inputs), expected)
    if error > TOLERANCE:  # a few deep models round this much in float32
        with contextlib.suppress(RuntimeError):  # experts have no float64 kernel
            error = min(error, difference(*(run_in_float64(use, model, inputs) for model in (ours, other))))
    return error


def compare(family, config, eager, inputs):
    """Raises if pliant's results are not those of transformers. Returns the verdict and the uses that were compared.

    In a few models the default implementation, SDPA, is right where eager attention is not. Eager attention adds a bool
    mask to the scores, and gives padding an average of the values, which a recurrent layer then passes on.
    """
    ours, expected, verdict = twin(family, config, eager, "pliant"), expected_results(eager, inputs), MATCHES
    with mock.patch.object(adaptor, "flex_attention", wraps=adaptor.flex_attention) as attention:
        for name, results in expected.items():
            error = error_in(USES[name], ours, eager, inputs, results)
            if not error <= TOLERANCE:
                sdpa, verdict = twin(family, config, eager, None), MATCHES_SDPA
                other_error = error_in(USES[name], ours, sdpa, inputs, run(USES[name], sdpa, inputs))
                assert other_error <= TOLERANCE, f"{name} differs by {error:.1e}, and from SDPA by {other_error:.1e}"
    if attention.called:
        return verdict, list(expected)
    layers = {type(x).__name__ for x in ours.modules() if "Attention" in type(x).__name__}
    assert not layers, f"pliant is never called by {sorted(layers)}"
    return NO_ATTENTION, []


def judge(family):
    """Returns a verdict and its details, or raises if pliant is at fault."""
    problems = []
    for make_config in tiny_models.configurations(family):
        try:
            with torch.device("meta"):
                size = sum(x.numel() for x in tiny_models.build(family, make_config(), "eager").parameters())
        except Exception as error:
            problems.append(error)
            continue
        config = make_config()
        if is_refused(family, config):
            return REFUSED, []
        try:
            if size > tiny_models.MOST_PARAMETERS:
                raise MemoryError(f"{size} parameters")
            eager, inputs = eager_model(family, config)
        except Exception as error:
            problems.append(error)
            continue
        return compare(family, config, eager, inputs)
    return NO_MODEL, [summary(problems[0])]


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def main():
    pliant.integrations.transformers.register()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", pliant.errors.FallbackWarning)
    counts = collections.Counter()
    for family in sys.argv[1:] or tiny_models.FAMILIES:
        try:
            verdict, details = judge(family)
        except Exception as error:
            verdict, details = "FAILS", [summary(error)]
        counts.update([verdict, *(f"{MATCHES} in {use}" for use in details if verdict == MATCHES)])
        print(f"{family}: {verdict}", *details, sep=" | ", flush=True)
    print(f"transformers {transformers.__version__}:", dict(counts))
    sys.exit(counts["FAILS"] > 0)


if __name__ == "__main__":
    main()
