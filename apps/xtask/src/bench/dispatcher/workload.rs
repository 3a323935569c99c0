//! Which stream each commit of a backlog belongs to.

const STREAMS: usize = 1000;
const LONGEST_BURST: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Workload {
    Uniform,
    /// A random stream gets one to five commits in a row.
    Bursts,
    /// The n-th stream gets commits in proportion to 1/n.
    Zipf,
    OneStream,
}

impl Workload {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Uniform => "spread evenly over 1,000 streams",
            Self::Bursts => "in bursts of 1 to 5 over 1,000 streams",
            Self::Zipf => "spread by Zipf's law over 1,000 streams",
            Self::OneStream => "of one stream",
        }
    }

    /// The same endless sequence of stream numbers each time.
    pub(super) fn streams(self) -> Box<dyn Iterator<Item = usize>> {
        let mut random = fastrand::Rng::with_seed(1);
        match self {
            Self::Uniform => Box::new(std::iter::repeat_with(move || random.usize(..STREAMS))),
            Self::Bursts => {
                let burst = move || {
                    std::iter::repeat_n(random.usize(..STREAMS), random.usize(1..=LONGEST_BURST))
                };
                Box::new(std::iter::repeat_with(burst).flatten())
            }
            Self::Zipf => {
                let sums = Vec::from_iter((1..=STREAMS).scan(0.0, |sum, rank| {
                    *sum += 1.0 / rank as f64;
                    Some(*sum)
                }));
                Box::new(std::iter::repeat_with(move || {
                    let point = random.f64() * sums[STREAMS - 1];
                    sums.partition_point(|sum| *sum < point)
                }))
            }
            Self::OneStream => Box::new(std::iter::repeat(0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_workload_has_the_skew_that_it_names() {
        let shares = |workload: Workload| {
            let streams = Vec::from_iter(workload.streams().take(1_000_000));
            let first = streams.iter().filter(|stream| **stream == 0).count();
            let repeats = streams.windows(2).filter(|pair| pair[0] == pair[1]).count();
            [first, repeats].map(|count| (count + 5000) / 10_000)
        };
        assert_eq!(shares(Workload::Uniform), [0, 0]);
        assert_eq!(shares(Workload::Bursts), [0, 67]);
        assert_eq!(shares(Workload::Zipf), [13, 3]);
        assert_eq!(shares(Workload::OneStream), [100, 100]);
    }
}
