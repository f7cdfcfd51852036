"""The losses that all critics share, and the ensemble's. B transitions, N critics, E members, D targets."""

from collections.abc import Callable, Sequence

from mbpo_tf.nn.backend import Tensor, tf

LARGEST_SURPRISE = 50.0


def same_shape(*tensors: Tensor) -> None:
    """[B] against [B, 1] would broadcast to [B, B] without complaint."""
    shapes = {tuple(tensor.shape) for tensor in tensors}
    if len(shapes) > 1:
        raise ValueError(f"expected one shape, got {sorted(shapes)}")


def td_target(reward: Tensor, terminal: Tensor, next_value: Tensor, discount: float) -> Tensor:
    """y = r + γ (1 − d) V(s′), without gradient. All [B]."""
    same_shape(reward, terminal, next_value)
    return tf.stop_gradient(reward + discount * (1 - terminal) * next_value)


def td_losses(q: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Each critic's weighted mean squared error: all [N, B] -> [N]."""
    same_shape(q, target, weights)
    return tf.reduce_mean(weights * tf.square(q - target), axis=-1)


def bounded_log_variance(raw: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Squeeze log-variances [..., D] softly between learned bounds [D] (Chua et al. 2018, appendix A.1)."""
    return low + tf.nn.softplus(high - tf.nn.softplus(high - raw) - low)


def gaussian_loss(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    """Σ over members of mean(error²·e^(−v) + v). All [E, B, D]."""
    same_shape(mean, log_variance, target)
    return _over_known(mean, target, lambda error: tf.square(error) * tf.exp(-log_variance) + log_variance)


def calibration_loss(mean: Tensor, std: Tensor, target: Tensor, unit: Tensor) -> Tensor:
    """A Gaussian's negative log-likelihood, summed over targets, with the mean's errors counted in `unit`. All [B, D].

    A surprise pulls on the mean in full, but on the std no harder than one of `LARGEST_SURPRISE` stds. The square of a
    collision that comes out of the blue would throw every std far too high, and Adam would be slow to bring them back.
    """

    def of_error(error: Tensor) -> Tensor:
        pull = tf.stop_gradient(tf.minimum(tf.square(error / std), LARGEST_SURPRISE**2))
        return 0.5 * tf.square(error / tf.stop_gradient(unit)) + (1 - pull) * tf.math.log(std)

    return target.shape[-1] * _over_known(mean[None], target[None], of_error)


def robust_loss(mean: Tensor, target: Tensor) -> Tensor:
    """Σ over members of mean √(error² + 0.01): squared for small errors, absolute for the large ones of impacts."""
    same_shape(mean, target)
    return _over_known(mean, target, lambda error: tf.sqrt(tf.square(error) + 0.01))


def categorical_loss(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Σ over members of the mean cross-entropy. Both [E, B, K], and a NaN is a value that is not known."""
    known = tf.where(tf.math.is_nan(one_hot), 0.0, one_hot)
    return -tf.reduce_sum(tf.reduce_mean(known * tf.nn.log_softmax(logits), axis=1))


def _over_known(mean: Tensor, target: Tensor, loss_of_error: Callable[[Tensor], Tensor]) -> Tensor:
    """A target that is NaN is not known, and costs nothing."""
    is_unknown = tf.math.is_nan(target)
    each = loss_of_error(mean - tf.where(is_unknown, 0.0, target))
    return tf.reduce_sum(tf.reduce_mean(tf.where(is_unknown, 0.0, each), axis=(1, 2)))


def variance_bound_loss(low: Tensor, high: Tensor) -> Tensor:
    """Pulls the learned log-variance bounds [D] together."""
    return 0.01 * (tf.reduce_sum(high) - tf.reduce_sum(low))


def weight_decay_loss(kernels: Sequence[Tensor], decays: Sequence[float]) -> Tensor:
    """Σ over layers of λ·½‖W‖²."""
    return tf.add_n([decay * tf.nn.l2_loss(kernel) for kernel, decay in zip(kernels, decays, strict=True)])
