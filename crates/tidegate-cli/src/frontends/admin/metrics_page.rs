//! Figures that have been read, on their way to `prometheus-client`, which writes them as text.

use std::fmt::{self, Display};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text::encode_registry},
    metrics::MetricType,
    registry::Registry,
};
use tidegate::operate::Distribution;

pub(super) type Labels = Vec<(&'static str, String)>;

pub(super) fn label(name: &'static str, value: impl Display) -> Labels {
    vec![(name, value.to_string())]
}

#[derive(Debug)]
pub(super) enum Sample {
    Count(u64),
    Number(f64),
    Times(Box<Distribution>),
}

impl From<u64> for Sample {
    fn from(count: u64) -> Self {
        Self::Count(count)
    }
}

impl From<usize> for Sample {
    fn from(count: usize) -> Self {
        Self::Count(count as u64)
    }
}

impl From<bool> for Sample {
    fn from(flag: bool) -> Self {
        Self::Count(flag.into())
    }
}

impl From<f64> for Sample {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl Sample {
    /// A counter's name ends in `_total` already, as Prometheus's text format has it in the heading too.
    /// So its value is written as a gauge's is, with no further suffix.
    fn encode(&self, encoder: &mut MetricEncoder<'_>) -> fmt::Result {
        let times = match self {
            Self::Count(count) => return encoder.encode_gauge(count),
            Self::Number(number) => return encoder.encode_gauge(number),
            Self::Times(times) => times,
        };
        let bounds = times.cumulative().map(|(bound, total)| (bound.as_secs_f64(), total));
        let mut below = 0;
        let buckets: Vec<_> = bounds
            .chain([(f64::INFINITY, times.count())])
            .map(|(bound, total)| (bound, total - std::mem::replace(&mut below, total)))
            .collect();
        encoder.encode_histogram::<NoLabelSet>(
            times.sum().as_secs_f64(),
            times.count(),
            &buckets,
            None,
        )
    }
}

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    series: Vec<(Labels, Sample)>,
}

#[derive(Debug, Default)]
pub(super) struct Page(Vec<Family>);

impl Page {
    /// A counter if its name ends in `_total`, and otherwise a gauge.
    pub(super) fn family<V: Into<Sample>>(
        &mut self,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, V)>,
    ) {
        let kind = if name.ends_with("_total") { MetricType::Counter } else { MetricType::Gauge };
        let series = series.into_iter().map(|(labels, value)| (labels, value.into())).collect();
        self.0.push(Family { name, help, kind, series });
    }

    pub(super) fn one(&mut self, name: &'static str, help: &'static str, value: impl Into<Sample>) {
        self.family(name, help, [(Labels::new(), value)]);
    }

    pub(super) fn histogram(
        &mut self,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, Distribution)>,
    ) {
        let series = series
            .into_iter()
            .map(|(labels, times)| (labels, Sample::Times(times.into())))
            .collect();
        self.0.push(Family { name, help, kind: MetricType::Histogram, series });
    }

    pub(super) fn into_text(self) -> String {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        // Writing to a string cannot fail.
        let _ = encode_registry(&mut text, &registry);
        text
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for Family { name, help, kind, series } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, sample) in series {
                if labels.is_empty() {
                    sample.encode(&mut family)?;
                } else {
                    sample.encode(&mut family.encode_family(labels)?)?;
                }
            }
        }
        Ok(())
    }
}
