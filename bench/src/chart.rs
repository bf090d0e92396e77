//! A run's ratios against their targets, as SVG.

use crate::table::{Table, Target, number, target_ratio};

const WIDTH: usize = 900;
const TOP: usize = 64;
const ROW: usize = 36;

/// The ends of the logarithmic axis, as ratios and as pixels. A bar beyond them is cut off.
const RANGE: [f64; 2] = [0.1, 1000.0];
const AXIS: [f64; 2] = [330.0, 700.0];

/// The chart has a background of its own, so it stays readable on a page of the other scheme.
const STYLE: &str = "\
svg { --back: #fff; --ink: #1f2328; --soft: #59636e; --grid: #d1d9e0; --met: #0969da; --missed: #bc4c00 }
@media (prefers-color-scheme: dark) {
  svg { --back: #0d1117; --ink: #f0f6fc; --soft: #9198a1; --grid: #3d444d; --met: #4493f8; --missed: #f0883e }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink) }
.back { fill: var(--back) }
.strong { font-weight: 600 }
.soft { font-size: 12px; fill: var(--soft) }
.grid { stroke: var(--grid) }
.target { stroke: var(--ink); stroke-width: 2 }
.met { fill: var(--met) }
.missed { fill: var(--missed) }";

const TITLE: &str = "commitpost beside its peers";
const LEGEND: &str = "Times better than the peer, on a logarithmic scale. A tick marks the target.";

struct Bar {
    name: &'static str,
    what: String,
    /// The ratio and its target. A benchmark that failed has neither.
    ratios: Option<(f64, f64)>,
    is_met: bool,
}

impl Bar {
    fn all_of(table: &Table) -> Vec<Self> {
        let bar = |what, ratios, is_met| Self {
            name: table.name,
            what,
            ratios,
            is_met,
        };
        if table.failed {
            return vec![bar(String::new(), None, false)];
        }
        let bars = table.rows.iter().filter_map(|row| {
            let Some(Target::Ratio(target)) = row.target else {
                return None;
            };
            let what = format!("{} / {}", row.label, table.columns[1]);
            let what = what.replace('&', "&amp;").replace('<', "&lt;");
            Some(bar(what, Some((row.ratio()?, target)), row.is_met()))
        });
        bars.collect()
    }

    fn verdict(&self) -> String {
        let Some((ratio, target)) = self.ratios else {
            return "failed".to_owned();
        };
        let word = if self.is_met { "target" } else { "misses" };
        format!("{}×, {word} {}", number(ratio), target_ratio(target))
    }

    fn draw(&self, y: usize) -> String {
        let (name, what, verdict) = (self.name, &self.what, self.verdict());
        let class = if self.is_met { "met" } else { "missed" };
        let marks = self.ratios.map(|(ratio, target)| {
            let [left, right] = [AXIS[0], place(ratio)];
            let (width, tick) = ((right - left).max(1.0), place(target));
            format!(
                r#"<rect class="{class}" x="{left}" y="10" width="{width}" height="14"/><path class="target" d="M{tick} 6v22"/>"#
            )
        });
        format!(
            r#"<g transform="translate(0 {y})"><text class="strong" x="16" y="15">{name}</text><text class="soft" x="16" y="29">{what}</text>{}<text class="{class}" x="{}" y="22">{verdict}</text></g>"#,
            marks.unwrap_or_default(),
            AXIS[1] + 24.0,
        )
    }
}

fn place(ratio: f64) -> f64 {
    let share = (ratio.clamp(RANGE[0], RANGE[1]) / RANGE[0]).log(RANGE[1] / RANGE[0]);
    (AXIS[0] + share * (AXIS[1] - AXIS[0])).round()
}

pub fn draw(tables: &[Table]) -> String {
    let bars = Vec::from_iter(tables.iter().flat_map(Bar::all_of));
    let (length, height) = (bars.len() * ROW, TOP + bars.len() * ROW + 32);
    let spoken = |bar: &Bar| format!(" {}, {}: {}.", bar.name, bar.what, bar.verdict());
    let spoken = String::from_iter(bars.iter().map(spoken));
    let grid = [0.1, 1.0, 10.0, 100.0, 1000.0].map(|ratio| {
        let (x, y) = (place(ratio), TOP + length + 18);
        format!(
            r#"<path class="grid" d="M{x} {TOP}v{length}"/><text class="soft" x="{x}" y="{y}" text-anchor="middle">{ratio}×</text>"#
        )
    });
    let tops = (TOP..).step_by(ROW);
    let bars = Vec::from_iter(bars.iter().zip(tops).map(|(bar, y)| bar.draw(y)));
    let (grid, bars) = (grid.join("\n"), bars.join("\n"));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" aria-labelledby="title desc">
<title id="title">{TITLE}</title>
<desc id="desc">{LEGEND}{spoken}</desc>
<style>
{STYLE}
</style>
<rect class="back" width="{WIDTH}" height="{height}" rx="6"/>
<text class="strong" x="16" y="26">{TITLE}</text>
<text class="soft" x="16" y="44">{LEGEND}</text>
{grid}
{bars}
</svg>
"#
    )
}
