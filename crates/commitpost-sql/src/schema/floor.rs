//! The oldest servers on which our SQL works.

use commitpost::sql::{Dialect, Error, ErrorKind, Executor};

use super::SQL;
use crate::db::Conn;

/// Has `xid8` and `gen_random_uuid()`.
const POSTGRES: (&str, &[u32]) = ("PostgreSQL", &[13]);
/// Its `JSON_TABLE` takes a JSON null.
const MYSQL: (&str, &[u32]) = ("MySQL", &[8, 0, 21]);
/// Has `JSON_TABLE`.
const MARIADB: (&str, &[u32]) = ("MariaDB", &[10, 6]);

/// Refuses a server that is too old. SQLite is part of this program.
pub(super) async fn require(conn: &mut Conn) -> Result<(), Error> {
    if conn.dialect() == Dialect::Sqlite {
        return Ok(());
    }
    let row = conn.row(SQL, "server", &[]).await?;
    let refusal = refusal(conn.dialect(), row.text(0)?);
    refusal.map_or(Ok(()), |text| Err(Error::new(ErrorKind::Statement, text)))
}

fn refusal(dialect: Dialect, version: &str) -> Option<String> {
    let (product, floor) = match dialect {
        Dialect::Mysql if version.contains("MariaDB") => MARIADB,
        Dialect::Mysql => MYSQL,
        Dialect::Postgres => POSTGRES,
        Dialect::Sqlite => return None,
    };
    // Some proxies pass on the prefix with which MariaDB greets old clients.
    let version = version.trim_start_matches("5.5.5-");
    let numbers = version.split(|c: char| !c.is_ascii_digit());
    let numbers: Vec<u32> = numbers.map_while(|number| number.parse().ok()).collect();
    (!numbers.is_empty() && numbers.as_slice() < floor).then(|| {
        let floor = Vec::from_iter(floor.iter().map(u32::to_string)).join(".");
        format!(
            "the server is {product} {version}, and commitpost needs {product} {floor} or later. \
             Upgrade the server"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_product_has_its_own_floor() {
        for (dialect, version, refused) in [
            (Dialect::Mysql, "5.7.44-log", true),
            (Dialect::Mysql, "8.0.20", true),
            (Dialect::Mysql, "8.0.21", false),
            (Dialect::Mysql, "8.4.0-0ubuntu1", false),
            (Dialect::Mysql, "10.5.27-MariaDB-log", true),
            (Dialect::Mysql, "5.5.5-10.6.4-MariaDB", false),
            (Dialect::Mysql, "11.4.2-MariaDB", false),
            (Dialect::Postgres, "9.6.24", true),
            (Dialect::Postgres, "12.22 (Debian 12.22-1)", true),
            (Dialect::Postgres, "13.0", false),
            (Dialect::Postgres, "19beta1", false),
        ] {
            assert_eq!(refusal(dialect, version).is_some(), refused, "{version}");
        }
    }
}
