//! A bar chart as SVG.

use crate::bench::grouped;

const WIDTH: usize = 720;
const LABELS: f64 = 260.0;
const LONGEST_BAR: f64 = 390.0;
const ROW: usize = 30;
const TOP: usize = 48;

pub(super) struct Bar {
    pub(super) label: String,
    pub(super) value: f64,
    pub(super) is_ours: bool,
}

pub(super) fn draw(title: &str, bars: &[Bar]) -> String {
    let height = TOP + bars.len() * ROW + 10;
    let most = bars.iter().map(|bar| bar.value).fold(1.0, f64::max);
    let row = |(index, bar): (usize, &Bar)| {
        let (top, length) = (TOP + index * ROW, LONGEST_BAR * bar.value / most);
        let (baseline, label, value) = (top + 15, &bar.label, grouped(bar.value));
        let (label_end, value_start) = (LABELS - 10.0, LABELS + length + 6.0);
        let colour = if bar.is_ours { "#2b6cb0" } else { "#a0aec0" };
        format!(
            r#"  <text x="{label_end}" y="{baseline}" text-anchor="end">{label}</text>
  <rect x="{LABELS}" y="{top}" width="{length:.1}" height="20" fill="{colour}"/>
  <text x="{value_start:.1}" y="{baseline}">{value}</text>
"#
        )
    };
    let rows: String = bars.iter().enumerate().map(row).collect();
    // Its own background keeps it readable on a dark page.
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img"
     font-family="sans-serif" font-size="13" fill="#1a202c">
  <title>{title}</title>
  <rect width="100%" height="100%" fill="#fff"/>
  <text x="16" y="28" font-size="15" font-weight="bold">{title}</text>
{rows}</svg>
"##
    )
}
