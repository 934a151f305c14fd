//! Bar charts side by side, as SVG.

use crate::meter::short;

const PANEL: f64 = 430.0;
const LABELS: f64 = 155.0;
const BARS: f64 = 220.0;

/// Bars whose label is code are this crate's.
pub fn svg(panels: &[(&str, Vec<(&str, f64)>)]) -> String {
    let mut lines = Vec::new();
    for (left, (title, bars)) in (0..).map(|n| f64::from(n) * PANEL).zip(panels) {
        lines.push(format!(
            r#"<text x="{}" y="24" font-weight="bold">{title}</text>"#,
            left + LABELS
        ));
        let longest = bars.iter().map(|(_, value)| *value).fold(0.0, f64::max);
        for (top, (label, value)) in (0..).map(|n| 38 + n * 26).zip(bars) {
            let (x, width, baseline) = (left + LABELS, BARS * value / longest, top + 14);
            let colour = if label.starts_with('`') {
                "#1f6feb"
            } else {
                "#9aa4ae"
            };
            let label = label.replace('<', "&lt;").replace('`', "");
            lines.push(format!(
                r#"<text x="{}" y="{baseline}" text-anchor="end">{label}</text>"#,
                x - 8.0
            ));
            lines.push(format!(
                r#"<rect x="{x}" y="{top}" width="{width:.1}" height="19" fill="{colour}"/>"#
            ));
            lines.push(format!(
                r#"<text x="{:.1}" y="{baseline}">{}</text>"#,
                x + width + 6.0,
                short(*value)
            ));
        }
    }
    let (width, height) = (PANEL * panels.len() as f64, 48 + 26 * panels[0].1.len());
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         font-family=\"sans-serif\" font-size=\"13\">\n<rect width=\"100%\" height=\"100%\" \
         fill=\"white\"/>\n{}\n</svg>\n",
        lines.join("\n"),
    )
}
