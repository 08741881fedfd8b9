//! Losses and their gradients.

use primfuse_dialects::Attr;

use super::activation::{log_sigmoid, log_softmax};
use super::arguments::FromAttr;
use super::indexing::coordinates;
use super::prelude::*;
use super::reduction::Axes;
use super::unary::sign;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        nll_loss_forward | nll_loss2d_forward(self, target, weight, reduction, ignore_index) => nll_loss;
        nll_loss | nll_loss2d | nll_loss_nd(self, target, weight = None, reduction = 1, ignore_index = -100) =>
            |x, target, weight, how, ignored| nll_loss(x, target, weight, how, ignored).map(|[loss, _]| loss);
        nll_loss_backward | nll_loss2d_backward(grad_output, self, target, weight, reduction, ignore_index, total_weight) =>
            nll_loss_backward;
        cross_entropy_loss(self, target, weight = None, reduction = 1, ignore_index = -100, label_smoothing = 0.0) =>
            cross_entropy;
    }
    rows! { table, aten, Elementwise:
        mse_loss(self, target, reduction = 1) => loss(|x, y| (x - y) * (x - y));
        l1_loss(self, target, reduction = 1) => loss(|x, y| (x - y).abs());
        soft_margin_loss(self, target, reduction = 1) => loss(|x, y| (-x * y).exp().log1p());
        smooth_l1_loss(self, target, reduction = 1, beta = 1.0) => smooth_l1;
        huber_loss(self, target, reduction = 1, delta = 1.0) => huber;
        binary_cross_entropy(self, target, weight = None, reduction = 1) => binary_cross_entropy;
        binary_cross_entropy_with_logits(self, target, weight = None, pos_weight = None, reduction = 1) =>
            binary_cross_entropy_with_logits;

        mse_loss_backward(grad_output, self, target, reduction) => gradient(|x, y| (x - y) * 2.0);
        soft_margin_loss_backward(grad_output, self, target, reduction) =>
            gradient(|x, y| -y * (-x * y).exp() / ((-x * y).exp() + 1.0));
        smooth_l1_loss_backward(grad_output, self, target, reduction, beta) => |grad, x, y, how, beta: f64| {
            gradient(|x, y| (x - y).abs().lt(beta).select((x - y) / beta, sign(x - y)))(grad, x, y, how)
        };
        huber_loss_backward(grad_output, self, target, reduction, delta) => |grad, x, y, how, delta: f64| {
            gradient(|x, y| (x - y).max(-delta).min(delta))(grad, x, y, how)
        };
        binary_cross_entropy_backward(grad_output, self, target, weight = None, reduction = 1) =>
            |grad, x, y, weight, how| {
                gradient(|x, y| weighted((x - y) / ((1.0 - x) * x).max(1e-12), weight))(grad, x, y, how)
            };
    }
}

/// How the losses of the elements are joined.
#[derive(Clone, Copy, PartialEq)]
enum Summary {
    Each,
    Mean,
    Sum,
}

impl FromAttr<'_> for Summary {
    fn from_attr(context: &Context, attr: &Attr) -> Option<Self> {
        [Self::Each, Self::Mean, Self::Sum].get(usize::try_from(i64::from_attr(context, attr)?).ok()?).copied()
    }
}

fn total(x: Val) -> Val {
    Axes::of(x, |_| true).sum(x)
}

fn weighted<'b>(x: Val<'b>, weight: Option<Val<'b>>) -> Val<'b> {
    weight.map_or(x, |weight| x * Operand::from(weight))
}

/// A loss that is a function of each element of the input and the target.
fn loss<'b>(each: impl Fn(Val<'b>, Val<'b>) -> Val<'b>) -> impl Fn(Operand<'b>, Operand<'b>, Summary) -> Val<'b> {
    move |x, target, summary| {
        let dtype = float_type(result_type(&[x, target]));
        let [x, target] = promoted([x, target], dtype);
        let losses = each(x, target);
        let joined = match summary {
            Summary::Each => losses,
            Summary::Mean => total(losses) / &losses.tensor().numel(),
            Summary::Sum => total(losses),
        };
        joined.to(dtype)
    }
}

/// The gradient of a [`loss`], given the slope at each element.
fn gradient<'b>(
    slope: impl Fn(Val<'b>, Val<'b>) -> Val<'b>,
) -> impl Fn(Operand<'b>, Operand<'b>, Operand<'b>, Summary) -> Val<'b> {
    move |grad, x, target, summary| {
        let dtype = result_type(&[x, target]);
        let [x, target] = promoted([x, target], dtype);
        let grad = grad.beside(x);
        (slope(x, target) * if summary == Summary::Mean { grad / &x.tensor().numel() } else { grad }).to(dtype)
    }
}

fn smooth_l1<'b>(x: Operand<'b>, target: Operand<'b>, summary: Summary, beta: f64) -> Val<'b> {
    let each = |gap: Val<'b>| gap.lt(beta).select(0.5 * gap * gap / beta, gap - 0.5 * beta);
    loss(|x, y| each((x - y).abs()))(x, target, summary)
}

fn huber<'b>(x: Operand<'b>, target: Operand<'b>, summary: Summary, delta: f64) -> Val<'b> {
    let each = |gap: Val<'b>| gap.lt(delta).select(0.5 * gap * gap, delta * (gap - 0.5 * delta));
    loss(|x, y| each((x - y).abs()))(x, target, summary)
}

fn binary_cross_entropy<'b>(x: Operand<'b>, target: Operand<'b>, weight: Option<Val<'b>>, summary: Summary) -> Val<'b> {
    let each = |x: Val<'b>, y: Val<'b>| {
        let x = x.check(x.ge(0.0) & x.le(1.0) & y.ge(0.0) & y.le(1.0), Fault::Domain);
        weighted((y - 1.0) * (-x).log1p().max(-100.0) - y * x.log().max(-100.0), weight)
    };
    loss(each)(x, target, summary)
}

fn binary_cross_entropy_with_logits<'b>(
    x: Operand<'b>,
    target: Operand<'b>,
    weight: Option<Val<'b>>,
    positive_weight: Option<Val<'b>>,
    summary: Summary,
) -> Val<'b> {
    let each = |x: Val<'b>, y: Val<'b>| {
        let emphasis = positive_weight.map(|positive| (Operand::from(positive).beside(x) - 1.0).fma(y, 1.0));
        weighted((1.0 - y) * x - weighted(log_sigmoid(x), emphasis), weight)
    };
    loss(each)(x, target, summary)
}

/// The targets of a classification.
struct Labels<'b> {
    /// The dimension of the scores that runs over the classes.
    dim: usize,
    /// Each sample's label, as given.
    target: Val<'b>,
    /// Each sample's class; 0 where it is ignored.
    classes: Val<'b>,
    counted: Val<'b>,
    /// The weight of each sample's class.
    weights: Option<Val<'b>>,
}

impl<'b> Labels<'b> {
    fn new(scores: Val<'b>, target: Val<'b>, weights: Option<Val<'b>>, ignored: &Expr) -> Result<Self> {
        ensure!(scores.rank() > 0 && target.dtype().is_int(), "class labels are integers, and scores have classes");
        let (dim, mut samples) = (usize::from(scores.rank() > 1), scores.shape());
        samples.remove(dim);
        let target = target.reshape(&samples).to(DType::I64);
        let counted = target.ne(ignored);
        let classes = counted.select(target, 0);
        let weights = weights.map(|weights| widened(weights.gather(&[classes], false)));
        Ok(Self { dim, target, classes, counted, weights })
    }
}

/// The loss, and the total weight of the samples.
fn nll_loss<'b>(
    scores: Val<'b>,
    target: Val<'b>,
    weights: Option<Val<'b>>,
    summary: Summary,
    ignored: Expr,
) -> Result<[Val<'b>; 2]> {
    let labels = Labels::new(scores, target, weights, &ignored)?;
    let mut indices = coordinates(scores, &labels.classes.shape());
    indices.insert(labels.dim, labels.classes);
    let losses = labels.counted.select(-weighted(widened(scores.gather(&indices, false)), labels.weights), 0.0);
    let weight = total(labels.counted.select(labels.weights.unwrap_or(losses.constant(1.0)), 0.0));
    let results = match summary {
        Summary::Each if scores.rank() > 1 => [losses, weight.constant(0.0)],
        Summary::Each | Summary::Sum => [total(losses), weight],
        Summary::Mean => [total(losses) / weight, weight],
    };
    Ok(results.map(|result| result.to(scores.dtype())))
}

/// Compares where eager scatters. Of `scores` it reads only the type: training passes a stand-in, so as not to save them.
fn nll_loss_backward<'b>(
    grad: Val<'b>,
    scores: Val<'b>,
    target: Val<'b>,
    weights: Option<Val<'b>>,
    summary: Summary,
    ignored: Expr,
    total_weight: Val<'b>,
) -> Result<Val<'b>> {
    let labels = Labels::new(scores, target, weights, &ignored)?;
    // Eager rounds the quotient before it weights it.
    let grad = if summary == Summary::Mean { (widened(grad) / widened(total_weight)).to(scores.dtype()) } else { grad };
    let each = labels.counted.select(weighted(-widened(grad), labels.weights).to(scores.dtype()), 0.0);
    let classes = Axes::of(scores, |dim| dim == labels.dim);
    let is_target = scores.builder.iota(&scores.shape(), labels.dim, scores.device()).eq(classes.spread(labels.target));
    Ok(is_target.select(classes.spread(each), 0.0))
}

fn cross_entropy<'b>(
    scores: Val<'b>,
    target: Val<'b>,
    weights: Option<Val<'b>>,
    summary: Summary,
    ignored: Expr,
    smoothing: f64,
) -> Result<Val<'b>> {
    if smoothing != 0.0 || target.dtype().is_float() {
        return Err(Error::unsupported("its targets are probabilities"));
    }
    Ok(nll_loss(log_softmax(scores, i64::from(scores.rank() > 1), None)?, target, weights, summary, ignored)?[0])
}
