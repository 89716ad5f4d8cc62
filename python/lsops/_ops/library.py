"""The operators' schemas. They are public: add arguments only as keywords with defaults."""

import torch

LIBRARY = torch.library.Library("lsops", "DEF")

_SMOOTHING = "int order=1, bool layerwise=True"
_BOUNDARY = 'str boundary="periodic"'
_GEOMETRY = f"int[]? dim=None, int[]? shape=None, {_BOUNDARY}"
_MECHANISM = 'str mechanism="gaussian", bool secure_mode=False'
_SGD = (
    "Tensor? momentum=None, Tensor? dampening=None, Tensor? weight_decay=None, "
    "Tensor? grad_scale=None, bool nesterov=False, bool maximize=False, "
    "bool[]? first_step=None"
)

LIBRARY.define(
    'solve(Tensor x, float sigma, int order=1, int dim=-1, str method="auto", '
    f"{_BOUNDARY}) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.define(  # It reads a sigma that lies on the CPU, which a CUDA graph would freeze.
    'solve_grid(Tensor x, Tensor sigma, int order=1, int[] dim=[-1], str method="auto", '
    f"{_BOUNDARY}) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
LIBRARY.define(  # It reads its result on the host, to raise for a line that failed.
    "whittaker(Tensor y, Tensor sigma, Tensor? weights=None, int order=2, int dim=-1, "
    "bool premultiplied=False) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)

for _schema in (
    f"smooth_(Tensor(a!)[] tensors, Tensor sigma, {_SMOOTHING}, {_GEOMETRY}) -> ()",
    "clip_sum_(Tensor(a!)[] sums, Tensor[] grad_samples, Tensor max_grad_norm, "
    'str mechanism="gaussian", bool accumulate=True, bool automatic=False) -> ()',
    "add_noise_(Tensor(a!)[] tensors, Tensor(b!) stream, Tensor scale, "
    f"{_MECHANISM}, bool accumulate=True, int lag=0) -> ()",
    "sgd_step_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] momentum_buffers, Tensor lr, "
    f"Tensor sigma, {_SGD}, {_SMOOTHING}, "
    f"Tensor(c!)? stream=None, Tensor? noise_scale=None, {_MECHANISM}, {_GEOMETRY}, "
    "int lag=0) -> ()",
    "adam_step_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
    "Tensor(c!)[] exp_avg_sqs, Tensor(d!)[] max_exp_avg_sqs, Tensor(e!)[] steps, Tensor lr, "
    "Tensor sigma, Tensor beta1, Tensor beta2, Tensor eps, Tensor? weight_decay=None, "
    "Tensor? grad_scale=None, bool decoupled_weight_decay=False, bool maximize=False, "
    f"{_SMOOTHING}, Tensor(f!)? stream=None, Tensor? noise_scale=None, {_MECHANISM}, "
    f"Tensor(g!)[]? noisy_grads=None, {_GEOMETRY}, int lag=0) -> ()",
    "private_step_(Tensor(a!)[] params, Tensor[] grad_samples, Tensor(b!)[] sums, "
    "Tensor(c!)[] momentum_buffers, Tensor(d!) stream, Tensor max_grad_norm, "
    f"Tensor noise_multiplier, Tensor lr, Tensor sigma, {_SGD}, {_SMOOTHING}, {_MECHANISM}, "
    f"{_GEOMETRY}) -> ()",
):
    # They read their numbers on the host, so a CUDA graph would replay those of its capture.
    LIBRARY.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))

for _schema in (
    "conv_grad_samples(Tensor grad, Tensor input, int[] kernel_size, int[] stride, int[] padding, "
    "int[] dilation, int groups) -> Tensor",
    "norm_grad_samples(Tensor grad, Tensor input, int? groups, float eps, bool centred=True) "
    "-> (Tensor, Tensor)",
    "gram_matrices(Tensor input) -> Tensor",
    "clip_outer_(Tensor(a!)[] sums, Tensor?[] lefts, Tensor[] rights, Tensor(b!) factors, "
    "float bound, float scale=1, Tensor? others=None, bool accumulate=True, "
    "bool automatic=False, int group=1, Tensor(c!)? norms=None) -> ()",
):
    LIBRARY.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
