//! The database that the writers write to and the consumers apply to.

use std::path::Path;

use commitpost_testkit::{Mysql, Postgres, Process, Proxy, Session};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum SourceKind {
    Sqlite,
    PostgresPoll,
    PostgresLog,
    MysqlPoll,
    MysqlLog,
}

pub struct Database {
    pub kind: SourceKind,
    server: Server,
    /// Between commitpost and the server.
    pub proxy: Option<Proxy>,
    /// Straight to the server.
    pub url: String,
}

enum Server {
    None,
    Postgres(Postgres),
    Mysql(Mysql),
}

impl Database {
    pub async fn new(kind: SourceKind, folder: &Path) -> Self {
        let (url, port, server) = match kind {
            SourceKind::Sqlite => (
                format!("sqlite://{}/app.db", folder.display()),
                None,
                Server::None,
            ),
            SourceKind::PostgresPoll | SourceKind::PostgresLog => {
                let server = Postgres::new().await;
                (server.url(), Some(server.port()), Server::Postgres(server))
            }
            SourceKind::MysqlPoll | SourceKind::MysqlLog => {
                let server = Mysql::new().await;
                (server.url(), Some(server.port()), Server::Mysql(server))
            }
        };
        let proxy = match port {
            Some(port) => Some(Proxy::new(port).await),
            None => None,
        };
        Self {
            kind,
            server,
            proxy,
            url,
        }
    }

    pub fn proxied_url(&self) -> String {
        let Some(proxy) = &self.proxy else {
            return self.url.clone();
        };
        let (start, port_and_path) = self.url.rsplit_once(':').unwrap();
        format!(
            "{start}:{}/{}",
            proxy.port(),
            port_and_path.split_once('/').unwrap().1
        )
    }

    pub fn mode(&self) -> &'static str {
        if matches!(self.kind, SourceKind::PostgresLog | SourceKind::MysqlLog) {
            "log"
        } else {
            "poll"
        }
    }

    pub fn outbox(&self) -> &'static str {
        if matches!(self.server, Server::Postgres(_)) {
            "commitpost.outbox"
        } else {
            "commitpost_outbox"
        }
    }

    /// The type of a column that numbers rows as they are inserted.
    pub fn serial(&self) -> &'static str {
        match self.server {
            Server::None => "integer PRIMARY KEY",
            Server::Postgres(_) => "bigserial PRIMARY KEY",
            Server::Mysql(_) => "bigint AUTO_INCREMENT PRIMARY KEY",
        }
    }

    pub async fn session(&self) -> Session {
        Session::open(&self.url).await.unwrap()
    }

    pub fn process(&mut self) -> &mut Process {
        match &mut self.server {
            Server::None => unreachable!("SQLite has no server"),
            Server::Postgres(server) => server.process(),
            Server::Mysql(server) => server.process(),
        }
    }

    pub async fn kill_and_start(&mut self) {
        match &mut self.server {
            Server::None => {}
            Server::Postgres(server) => {
                server.crash();
                server.start().await;
            }
            Server::Mysql(server) => {
                server.crash();
                server.start().await;
            }
        }
    }

    /// Takes away the part of the log that has not been read. Nobody may be reading it.
    pub async fn lose_log(&self) {
        let session = self.session().await;
        if let Server::Postgres(_) = self.server {
            let end = "SELECT pg_terminate_backend(active_pid, 10000) FROM pg_replication_slots";
            session.exec(end).await;
            session
                .exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
                .await;
        } else {
            session.exec("FLUSH BINARY LOGS").await;
            let newest = session
                .rows("SHOW BINARY LOGS")
                .await
                .pop()
                .unwrap()
                .remove(0);
            session
                .exec(&format!("PURGE BINARY LOGS TO '{newest}'"))
                .await;
        }
    }
}
