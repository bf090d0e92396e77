//! PgBouncer in transaction mode.

use std::fs;

use tempfile::TempDir;

use crate::{Postgres, Process, command_as, free_port, temp_dir_for};

pub struct PgBouncer {
    _process: Process,
    _dir: TempDir,
    port: u16,
}

impl PgBouncer {
    /// Shares `pool_size` server connections among all clients, a transaction at a time.
    pub async fn new(postgres: &Postgres, pool_size: usize) -> Self {
        let (dir, port) = (temp_dir_for("postgres"), free_port());
        let server_port = postgres.port();
        let config = format!(
            "[databases]\n\
             * = host=127.0.0.1 port={server_port} user=postgres\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {port}\n\
             unix_socket_dir =\n\
             auth_type = any\n\
             pool_mode = transaction\n\
             default_pool_size = {pool_size}\n\
             server_round_robin = 1\n"
        );
        let path = dir.path().join("pgbouncer.ini");
        fs::write(&path, config).unwrap();
        let mut process = Process::spawn(command_as("postgres", "pgbouncer").arg(path));
        process.until_listening(port).await;
        Self {
            _process: process,
            _dir: dir,
            port,
        }
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }
}
