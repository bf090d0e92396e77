//! A MariaDB or MySQL server.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::unistd::Uid;
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, Row, mysql::MySqlRow};
use tempfile::TempDir;
use tokio::sync::Mutex;

use crate::{Process, command, free_port, temp_dir};

/// Small, to start quickly. Nothing waits for the disk, since a killed process loses nothing that it
/// has handed to the kernel.
const COMMON: &str = "--no-defaults --innodb-buffer-pool-size=32M --innodb-use-native-aio=0 \
    --innodb-flush-method=nosync --skip-innodb-doublewrite --performance-schema=OFF \
    --innodb-buffer-pool-load-at-startup=0 --innodb-log-buffer-size=2M --max-allowed-packet=64M";

const SERVING: &str = "--bind-address=127.0.0.1 --character-set-server=utf8mb4 \
    --log-bin=binlog --binlog-format=ROW --binlog-row-metadata=FULL --server-id=1 \
    --sync-binlog=0 --innodb-flush-log-at-trx-commit=2";

const MARIADB: &str = "--innodb-log-file-size=8M --innodb-data-file-path=ibdata1:6M:autoextend \
    --aria-pagecache-buffer-size=1M --key-buffer-size=64K --debug-no-sync";

/// A version that does not know a `loose` option passes over it.
const MYSQL: &str = "--loose-innodb-redo-log-capacity=16M --loose-innodb-log-file-size=8M \
    --mysqlx=OFF --gtid-mode=ON --enforce-gtid-consistency=ON \
    --loose-innodb-log-writer-threads=OFF";

/// A fresh server that writes a row binlog, with the database `app`. `root` needs no password.
///
/// It is MariaDB, unless `$COMMITPOST_TEST_MYSQLD` names MySQL's `mysqld`.
pub struct Mysql {
    process: Option<Process>,
    dir: TempDir,
    port: u16,
    options: Vec<String>,
    /// MySQL's program. MariaDB has none.
    mysqld: Option<PathBuf>,
}

impl Mysql {
    pub async fn new() -> Self {
        Self::with(&[]).await
    }

    /// With more options, such as `--sync-binlog=1`.
    pub async fn with(options: &[&str]) -> Self {
        Self::from_program(default_mysqld(), options).await
    }

    /// One version of MySQL itself, such as `"8.0.28"` or `"8.4"`, whatever the default server is.
    pub async fn version(version: &str, options: &[&str]) -> Self {
        let prefix = crate::conda("mysql-server", version).await;
        Self::from_program(Some(prefix.join("bin/mysqld")), options).await
    }

    async fn from_program(mysqld: Option<PathBuf>, options: &[&str]) -> Self {
        let mut server = Self {
            process: None,
            dir: temp_dir(),
            port: free_port(),
            options: options.iter().map(|&option| option.to_owned()).collect(),
            mysqld,
        };
        let mut copy = command("cp");
        copy.args(["-a", "--sparse=always"]);
        copy.arg(template(server.mysqld.as_deref()).await);
        Process::run(copy.arg(server.data_dir())).await.ok();
        // Each server draws a UUID of its own.
        fs::remove_file(server.data_dir().join("auto.cnf")).ok();
        server.start().await;
        let admin = MysqlClient::connect(&server.url().replace("/app", "")).await;
        admin.unwrap().exec("CREATE DATABASE app").await;
        server
    }

    /// Whether the default server is MariaDB.
    pub fn is_mariadb() -> bool {
        default_mysqld().is_none()
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("mysql://root@127.0.0.1:{}/app", self.port)
    }

    pub fn url_as(&self, user: &str, password: &str) -> String {
        format!("mysql://{user}:{password}@127.0.0.1:{}/app", self.port)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("socket")
    }

    /// A new connection as `root`.
    pub async fn client(&self) -> MysqlClient {
        MysqlClient::connect(&self.url()).await.unwrap()
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the server is down")
    }

    /// Starts it on the same port and data, and waits until it takes connections.
    pub async fn start(&mut self) {
        assert!(self.process.is_none(), "the server is already up");
        let mut server = command(self.mysqld.clone().unwrap_or("mariadbd".into()));
        server.args(options(self.mysqld.is_none(), &self.data_dir()));
        server.args(SERVING.split_whitespace());
        server.arg(format!("--port={}", self.port));
        server.arg(format!("--socket={}", self.socket().display()));
        server.arg(format!("--tmpdir={}", self.dir.path().display()));
        let mut process = Process::spawn(server.args(&self.options));
        process.until_logged("ready for connections").await;
        self.process = Some(process);
    }

    /// A clean shutdown.
    pub async fn stop(&mut self) {
        self.process().terminate().await.ok();
        self.process = None;
    }

    pub fn crash(&mut self) {
        self.process().kill();
        self.process = None;
    }
}

fn default_mysqld() -> Option<PathBuf> {
    env::var_os("COMMITPOST_TEST_MYSQLD").map(PathBuf::from)
}

fn options(mariadb: bool, data_dir: &Path) -> Vec<String> {
    let own = if mariadb { MARIADB } else { MYSQL };
    let mut all: Vec<_> = [COMMON, own]
        .join(" ")
        .split(' ')
        .map(str::to_owned)
        .collect();
    all.push(format!("--datadir={}", data_dir.display()));
    all.extend(Uid::effective().is_root().then(|| "--user=root".to_owned()));
    all
}

/// A data folder to copy, which is much quicker than making one. It is kept from run to run.
async fn template(mysqld: Option<&Path>) -> PathBuf {
    static MAKING: Mutex<()> = Mutex::const_new(());
    let _alone = MAKING.lock().await;
    let program = mysqld.unwrap_or(Path::new("/usr/bin/mariadb-install-db"));
    let found = fs::metadata(program);
    let found = found.unwrap_or_else(|_| panic!("{program:?} is missing. Run scripts/test"));
    let (user, inode, changed) = (Uid::effective(), found.ino(), found.mtime());
    let template = env::temp_dir().join(format!("commitpost-mysql-{user}-{inode}-{changed}"));
    if !template.exists() {
        let (draft, mut install) = (temp_dir(), command(program));
        install.args(options(mysqld.is_none(), draft.path()));
        install.args(match mysqld.is_none() {
            true => ["--auth-root-authentication-method=normal", "--skip-test-db"],
            false => ["--initialize-insecure", "--skip-log-bin"],
        });
        Process::run(&mut install).await.ok();
        // Another test binary may have got there first.
        let moved = fs::rename(&draft, &template);
        assert!(template.exists(), "{template:?}: {moved:?}");
    }
    template
}

/// One connection, through a driver that the relay does not use. Quotes mean what they do in
/// standard SQL, so that one test's text serves every database.
pub struct MysqlClient(Mutex<MySqlConnection>);

impl MysqlClient {
    pub async fn connect(url: &str) -> Result<Self, String> {
        let connection = MySqlConnection::connect(url).await;
        let client = Self(Mutex::new(connection.map_err(|error| error.to_string())?));
        let standard = "SET sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES,STRICT_ALL_TABLES'";
        client.attempt(standard).await?;
        Ok(client)
    }

    /// Runs any number of statements, and gives the rows of them all as text with `NULL` spelt out.
    pub async fn attempt(&self, sql: &str) -> Result<Vec<Vec<String>>, String> {
        let mut connection = self.0.lock().await;
        let rows = sqlx::Executor::fetch_all(&mut *connection, AssertSqlSafe(sql));
        let rows = rows.await.map_err(|error| error.to_string())?;
        Ok(rows.iter().map(texts).collect())
    }

    pub async fn exec(&self, sql: &str) -> Vec<Vec<String>> {
        let rows = self.attempt(sql).await;
        rows.unwrap_or_else(|error| panic!("{error}\nin {sql:.500}"))
    }
}

fn texts(row: &MySqlRow) -> Vec<String> {
    let text = |column| {
        let bytes: Option<&[u8]> = row.try_get_unchecked(column).unwrap();
        String::from_utf8_lossy(bytes.unwrap_or(b"NULL")).into_owned()
    };
    (0..row.len()).map(text).collect()
}
