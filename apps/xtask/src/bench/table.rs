//! Figures, and the tables that hold them.

/// A Markdown table that also lines up as plain text. The first column names the row.
pub(crate) struct Table {
    title: String,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub(crate) fn new(title: impl Into<String>, columns: &[&str]) -> Self {
        Self { title: title.into(), rows: vec![columns.iter().map(ToString::to_string).collect()] }
    }

    pub(crate) fn row(&mut self, cells: impl IntoIterator<Item = impl Into<String>>) {
        let cells: Vec<String> = cells.into_iter().map(Into::into).collect();
        assert_eq!(cells.len(), self.rows[0].len(), "one cell for each column");
        self.rows.push(cells);
    }

    pub(crate) fn print(&self) {
        println!("{}", self.render());
    }

    fn render(&self) -> String {
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<usize> =
            (0..self.rows[0].len()).map(|n| width(n).unwrap_or(0).max(2)).collect();
        let line = |cell: &dyn Fn(usize, usize) -> String| {
            let cells: Vec<_> =
                widths.iter().enumerate().map(|(n, width)| cell(n, *width)).collect();
            format!("| {} |\n", cells.join(" | "))
        };
        let row = |row: &Vec<String>| {
            line(&|n, width| match n {
                0 => format!("{:<width$}", row[n]),
                _ => format!("{:>width$}", row[n]),
            })
        };
        let rule = line(&|n, width| format!("{:->width$}", if n == 0 { "" } else { ":" }));
        let body: String = self.rows[1..].iter().map(row).collect();
        format!("{}\n\n{}{rule}{body}", self.title, row(&self.rows[0]))
    }
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(values, 50.0)
}

/// Interpolates between the two nearest values. It is NaN where there are none.
pub(crate) fn percentile(values: impl IntoIterator<Item = f64>, percent: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    let rank = percent / 100.0 * last as f64;
    let (low, high) = (values[rank.floor() as usize], values[rank.ceil() as usize]);
    low + (high - low) * rank.fract()
}

/// A figure rounded to a whole number, with commas between its thousands.
pub(crate) fn grouped(value: f64) -> String {
    let mut text = format!("{value:.0}");
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    let end = text.len();
    for from_end in (3..digits).step_by(3) {
        text.insert(end - from_end, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_markdown_with_its_figures_on_the_right() {
        let mut table = Table::new("Rates", &["Case", "Per second"]);
        table.row(["a".to_owned(), grouped(1_234_567.4)]);
        table.row(["longer".to_owned(), grouped(-999.0)]);
        let expected = "Rates\n\n| Case   | Per second |\n| ------ | ---------: |\n\
                        | a      |  1,234,567 |\n| longer |       -999 |\n";
        assert_eq!(table.render(), expected);
    }

    #[test]
    fn percentiles_ignore_the_order_of_the_values() {
        assert_eq!(median([9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median([4.0, 1.0]), 2.5);
        assert_eq!(percentile((0..=100).rev().map(f64::from), 99.0), 99.0);
        assert!(median([]).is_nan());
    }
}
