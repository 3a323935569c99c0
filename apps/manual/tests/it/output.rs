//! Compares what a guide shows with what was printed.

/// The first line of `shown` that `printed` lacks, or has only before an earlier line of `shown`.
pub(crate) fn missing_line<'a>(shown: &'a str, printed: &str) -> Option<&'a str> {
    let mut printed = printed.lines().map(single_spaced);
    shown.lines().filter(|line| !matches!(line.trim(), "" | "…")).find(|line| {
        let pattern = single_spaced(line);
        !printed.any(|line| matches(&pattern, &line))
    })
}

fn single_spaced(line: &str) -> String {
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn matches(pattern: &str, line: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('…') else { return pattern == line };
    let Some(line) = line.strip_prefix(start) else { return false };
    (0..=line.len()).filter_map(|at| line.get(at..)).any(|end| matches(rest, end))
}

#[test]
fn lines_must_be_whole_and_in_order() {
    let printed = "total 15\nnoise\nfeed   vm:71  live\n";
    assert_eq!(missing_line("total 15\n…\nfeed … live", printed), None);
    assert_eq!(missing_line("total 1", printed), Some("total 1"));
    assert_eq!(missing_line("feed … halted", printed), Some("feed … halted"));
    assert_eq!(missing_line("feed …\ntotal 15", printed), Some("total 15"));
    assert_eq!(missing_line("noise\nnoise", printed), Some("noise"));
}
