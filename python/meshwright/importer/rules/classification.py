"""Import rules for classification losses, which take class scores and labels."""

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Number, Value
from meshwright.importer.rules.formulas import Expression, where
from meshwright.importer.rules.indexing import gather_last_dim
from meshwright.importer.rules.layers import unflatten_rows
from meshwright.importer.rules.losses import REDUCTIONS, reduce_losses
from meshwright.importer.rules.registry import register_rule


def _move_classes_last(builder: Builder, scores: Value) -> Value:
    return builder.move_dim(scores, min(1, scores.rank - 1), -1)


def _emit_one_hot_mask(builder: Builder, labels: Value, class_count: int) -> Value:
    """Returns the one-hot mask of `labels`, with a new last dimension of `class_count`."""
    return builder.compare(
        builder.reshape(labels, (*labels.shape, 1)), "eq", builder.emit_iota((class_count,), 0, labels.dtype)
    )


@register_rule("cross_entropy_loss")
def import_cross_entropy(
    builder: Builder,
    logits: Value,
    labels: Value,
    weight: Value | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Value:
    logits = _move_classes_last(builder, logits)
    if labels.dtype.is_floating_point:
        target = Expression(builder, builder.cast(_move_classes_last(builder, labels)))
        if label_smoothing:
            target = target * (1 - label_smoothing) + label_smoothing / logits.shape[-1]
        terms = target * target.wrap_operand(builder.emit_op("log_softmax", builder.cast(logits)))
        terms = terms * terms.wrap_operand(builder.cast(weight)) if weight else terms
        return reduce_losses(-terms.wrap_operand(builder.reduce("sum", terms.value, [-1])), reduction).value
    if weight:
        log_probabilities = builder.emit_op("log_softmax", logits)
        return _compute_nll(builder, log_probabilities, labels, weight, reduction, ignore_index, label_smoothing)
    logits = unflatten_rows(logits)
    loss = builder.emit_op(
        "cross_entropy",
        logits,
        builder.reshape(labels, logits.shape[:-1]),
        shape=() if reduction else logits.shape[:-1],
        ignore_index=ignore_index if ignore_index != -100 else None,
        label_smoothing=float(label_smoothing) or None,
        reduction=REDUCTIONS[reduction] if reduction != 1 else None,
    )
    return builder.reshape(loss, builder.shape)


@register_rule("nll_loss_nd", "nll_loss", "nll_loss2d")
def import_nll_loss(
    builder: Builder,
    scores: Value,
    labels: Value,
    weight: Value | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
) -> Value:
    return _compute_nll(builder, _move_classes_last(builder, scores), labels, weight, reduction, ignore_index, 0)


def _compute_nll(
    builder: Builder,
    log_probabilities: Value,
    labels: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> Value:
    class_count = log_probabilities.shape[-1]
    labels = builder.check_index(builder.reshape(labels, log_probabilities.shape[:-1]), class_count, ignore_index)
    # Select instead of multiplying by a one-hot row, so that a -inf of another class does not give NaN.
    losses = -Expression(builder, gather_last_dim(builder, log_probabilities, labels))
    if weight:
        losses = losses * Expression(builder, gather_last_dim(builder, builder.cast(weight), labels))
    if label_smoothing:
        weighted = builder.emit_op("multiply", log_probabilities, builder.cast(weight)) if weight else log_probabilities
        class_sum = Expression(builder, builder.reduce("sum", weighted, [-1]))
        losses = losses * (1 - label_smoothing) - class_sum * (label_smoothing / class_count)
    is_counted = Expression(builder, labels).compare("ne", ignore_index)
    losses = where(is_counted, losses, 0)
    if REDUCTIONS[reduction] != "mean":
        return builder.reshape(reduce_losses(losses, reduction).value, builder.shape)

    # The label counts are integers that depend on no parameter, so micro-batching computes them over the full
    # batch. It could not do that for a sum of per-label weights if `weight` is a buffer.
    count_mask = (
        _emit_one_hot_mask(builder, builder.select(is_counted.value, labels, -1), class_count)
        if weight
        else is_counted.value
    )
    counts = builder.cast(count_mask, torch.int32)
    counts = builder.cast(builder.reduce("sum", counts, range(labels.rank)) if labels.rank else counts, torch.float32)
    if weight:
        class_weights = builder.emit_op("multiply", counts, builder.cast(weight, torch.float32))
        counts = builder.reduce("sum", builder.select(builder.compare(counts, "gt", 0), class_weights, 0), [0])
    total_loss = builder.reduce("sum", builder.cast(losses.value, torch.float32), range(labels.rank))
    return builder.cast(builder.emit_op("divide", total_loss, counts))


@register_rule("multi_margin_loss")
def import_multi_margin_loss(
    builder: Builder,
    scores: Value,
    labels: Value,
    p: Number = 1,
    margin: Number = 1,
    weight: Value | None = None,
    reduction: int = 1,
) -> Value:
    scores = builder.reshape(scores, (1,) * (2 - scores.rank) + scores.shape)
    sample_count, class_count = scores.shape
    labels = builder.check_index(builder.reshape(labels, (sample_count,)), class_count)
    label_scores = Expression(builder, builder.reshape(gather_last_dim(builder, scores, labels), (sample_count, 1)))
    violations = margin - label_scores + Expression(builder, scores)
    violations = where(
        (violations > 0) & ~Expression(builder, _emit_one_hot_mask(builder, labels, class_count)), violations, 0
    )
    losses = Expression(
        builder, builder.reduce("mean", (violations if p == 1 else violations.apply_op("square")).value, [1])
    )
    if weight:
        losses = losses * Expression(builder, gather_last_dim(builder, builder.reshape(weight, (class_count,)), labels))
    return builder.reshape(reduce_losses(losses, reduction).value, builder.shape)


@register_rule("multilabel_margin_loss")
def import_multilabel_margin_loss(builder: Builder, scores: Value, labels: Value, reduction: int = 1) -> Value:
    shape = (1,) * (2 - scores.rank) + scores.shape
    sample_count, class_count = shape
    labels = builder.check_index(builder.reshape(labels, shape), class_count, -1)
    # The first -1 terminates the label list of a sample.
    positions = builder.emit_iota(shape, 1)
    label_count = builder.reduce(
        "min", builder.select(builder.compare(labels, "lt", 0), positions, class_count), [1], keepdim=True
    )
    labels = builder.select(builder.compare(positions, "lt", label_count), labels, -1)
    is_label = builder.reduce(
        "max", builder.cast(_emit_one_hot_mask(builder, labels, class_count), torch.int32), [1], keepdim=True
    )

    # Dimension 1 indexes the labels, and dimension 2 the classes.
    column_shape = (sample_count, class_count, 1)
    scores = builder.reshape(scores, (sample_count, 1, class_count))
    label_scores = Expression(builder, builder.reshape(gather_last_dim(builder, scores, labels), column_shape))
    violations = 1 - label_scores + Expression(builder, scores)
    is_pair = (Expression(builder, builder.reshape(labels, column_shape)) >= 0) & (Expression(builder, is_label) < 1)
    sample_losses = Expression(
        builder, builder.reduce("sum", where(is_pair & (violations > 0), violations, 0).value, [1, 2])
    )
    return builder.reshape(reduce_losses(sample_losses / class_count, reduction).value, builder.shape)
