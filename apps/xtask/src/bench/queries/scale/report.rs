//! The figures of a run, and their table.

use crate::bench::{Table, grouped, median};

pub(super) struct Figures {
    /// Finds and aggregates for each write.
    pub(super) reads: f64,
    pub(super) get_mores: f64,
    pub(super) operations: f64,
    pub(super) percent_changing: f64,
    pub(super) median_ms: f64,
    pub(super) p99_ms: f64,
    pub(super) cpu_ms: f64,
    pub(super) result_mb: f64,
    pub(super) steady_mb: f64,
    pub(super) peak_mb: f64,
    pub(super) register_seconds: f64,
    pub(super) register_again_seconds: f64,
}

/// Prints the median of each figure over the runs with few queries, and over those with many.
pub(super) fn print(title: String, sizes: [usize; 2], runs: &[Vec<Figures>; 2]) {
    let [few, many] = sizes.map(|queries| format!("{} queries", grouped(queries as f64)));
    let mut table = Table::new(title, &["", &few, &many, "Target"]);
    let mut row = |name: &str, decimals: usize, target: &str, figure: &dyn Fn(&Figures) -> f64| {
        let [few, many] = runs.each_ref().map(|runs| median(runs.iter().map(figure)));
        table.row([name, &format!("{few:.decimals$}"), &format!("{many:.decimals$}"), target]);
    };
    let base_ms = median(runs[0].iter().map(|run| run.median_ms));

    row("Writes that change a result, %", 0, "", &|run| run.percent_changing);
    row("Finds and aggregates per write", 2, "≤ 2", &|run| run.reads);
    row("getMores per write", 2, "", &|run| run.get_mores);
    row("All operations per write", 2, "", &|run| run.operations);
    row("Write to client, median ms", 1, "", &|run| run.median_ms);
    row("Write to client, p99 ms", 1, "", &|run| run.p99_ms);
    row(&format!("Median / that of {few}"), 2, "≤ 1.3", &|run| run.median_ms / base_ms);
    row("queryd's processor ms per write", 2, "", &|run| run.cpu_ms);
    row("Results as JSON, MB", 1, "", &|run| run.result_mb);
    row("Resident MB, steady", 1, "", &|run| run.steady_mb);
    row("Resident MB, peak", 1, "", &|run| run.peak_mb);
    row("Beyond the results, steady MB", 1, "≤ 60", &|run| run.steady_mb - run.result_mb);
    row("Beyond the results, peak MB", 1, "≤ 60", &|run| run.peak_mb - run.result_mb);
    row("All register, s", 2, "≤ 30", &|run| run.register_seconds);
    row("All register again, s", 2, "≤ 30", &|run| run.register_again_seconds);
    table.print();
}
