//! The crate's imports point one way.
//!
//! An import counts against the module that defines the item, whichever `mod.rs` passes it on. Between
//! two folders it counts against the folders. A module may use what its own `mod.rs` defines.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// From the bottom up.
const LAYERS: [&str; 5] = ["db", "schema", "state", "source", "sink"];

type Module = Vec<String>;

/// Each module's code, without comments and tests.
#[derive(Default)]
struct Modules(BTreeMap<Module, String>);

impl Modules {
    fn read(&mut self, folder: &Path, parent: &Module) {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_stem().unwrap().to_str().unwrap();
            let mut module = parent.clone();
            module.extend((name != "mod" && name != "lib").then(|| name.to_owned()));
            if path.is_dir() {
                self.read(&path, &module);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = fs::read_to_string(&path).unwrap();
                let lines = text.lines().take_while(|line| *line != "mod tests {");
                let code = lines.filter(|line| !line.trim_start().starts_with("//"));
                self.0.insert(module, Vec::from_iter(code).join(" "));
            }
        }
    }

    /// The full path of each item of the crate that a module names.
    fn paths(&self, module: &Module) -> Vec<Module> {
        let (code, mut paths) = (&self.0[module], Vec::new());
        let starts = ["use ", "crate::", "super::"].map(|start| code.match_indices(start));
        for (at, start) in starts.into_iter().flatten() {
            if !code[..at].ends_with("::") {
                let text = &code[at + if start == "use " { start.len() } else { 0 }..];
                expand(text, Vec::new(), &mut paths);
            }
        }
        let resolve = |path: Module| {
            let ups = path.iter().take_while(|part| *part == "super").count();
            let full = match path.first()?.as_str() {
                "crate" => return Some(path[1..].to_vec()),
                _ => [&module[..module.len() - ups], &path[ups..]].concat(),
            };
            (ups > 0 || self.0.contains_key(&full[..=module.len()])).then_some(full)
        };
        paths.into_iter().filter_map(resolve).collect()
    }

    /// The module that defines an item.
    fn home(&self, path: &Module) -> Module {
        let length = (0..=path.len()).rfind(|&length| self.0.contains_key(&path[..length]));
        let (module, item) = path.split_at(length.unwrap());
        let mut named = self.paths(&module.to_vec()).into_iter();
        match named.find(|other| other != path && !item.is_empty() && other.last() == item.first())
        {
            Some(origin) => self.home(&origin),
            None => module.to_vec(),
        }
    }

    fn violations(&self) -> BTreeSet<String> {
        let mut imports = BTreeMap::<Module, BTreeSet<Module>>::new();
        for module in self.0.keys() {
            for home in self.paths(module).iter().map(|path| self.home(path)) {
                if let Some(fork) = module.iter().zip(&home).position(|(a, b)| a != b) {
                    let used = imports.entry(module[..=fork].to_vec()).or_default();
                    used.insert(home[..=fork].to_vec());
                }
            }
        }
        let leads_to = |start: &Module, goal: &Module| {
            let (mut seen, mut due) = (BTreeSet::new(), vec![start]);
            while let Some(next) = due.pop() {
                if seen.insert(next) {
                    due.extend(imports.get(next).into_iter().flatten());
                }
            }
            seen.contains(goal)
        };
        let layer = |module: &Module| {
            let layer = LAYERS.iter().position(|layer| *layer == module[0]);
            layer.unwrap_or_else(|| panic!("{} is in no layer", module[0]))
        };
        let mut violations = BTreeSet::new();
        for (user, used) in &imports {
            for used in used {
                let (from, to) = (user.join("::"), used.join("::"));
                if layer(used) > layer(user) {
                    violations.insert(format!("{from} imports {to}, which is above it"));
                } else if user.len() > 1 && leads_to(used, user) {
                    violations.insert(format!("{from} imports {to}, which leads back to it"));
                }
            }
        }
        violations
    }
}

/// Adds the paths in the tree that starts `text`, and gives what follows the tree.
fn expand<'a>(text: &'a str, mut prefix: Module, paths: &mut Vec<Module>) -> &'a str {
    let text = text.trim_start();
    if text.starts_with('{') {
        let mut rest = text;
        while !rest.starts_with('}') {
            rest = expand(&rest[1..], prefix.clone(), paths);
            rest = &rest[rest.find([',', '}']).unwrap()..];
        }
        return &rest[1..];
    }
    let rest = text.trim_start_matches(|char: char| char.is_alphanumeric() || char == '_');
    let word = &text[..text.len() - rest.len()];
    prefix.extend((word != "self" && !word.is_empty()).then(|| word.to_owned()));
    if let Some(rest) = rest.strip_prefix("::") {
        return expand(rest, prefix, paths);
    }
    paths.extend((!word.is_empty()).then_some(prefix));
    rest
}

#[test]
fn no_module_imports_upward_or_in_a_cycle() {
    let mut modules = Modules::default();
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    modules.read(&sources, &Vec::new());
    assert_eq!(modules.violations(), BTreeSet::new());
}

#[test]
fn an_upward_import_and_a_cycle_through_a_re_export_are_found() {
    let files = [
        ("", ""),
        ("db", "pub use pool::Pool;"),
        ("db::pool", "use super::{conn::{self, Conn}, };"),
        (
            "db::conn",
            "use super::Pool; fn f() { crate::state::load() }",
        ),
        ("state", "use crate::db::Pool;"),
    ];
    let module = |path: &str| path.split_terminator("::").map(str::to_owned).collect();
    let modules = Modules(
        files
            .map(|(path, code)| (module(path), code.to_owned()))
            .into(),
    );
    let expected = [
        "db imports state, which is above it",
        "db::conn imports db::pool, which leads back to it",
        "db::pool imports db::conn, which leads back to it",
    ];
    assert_eq!(Vec::from_iter(modules.violations()), expected);
}
