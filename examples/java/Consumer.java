import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.sql.DriverManager;
import java.sql.SQLException;

/** A webhook that enters each payment in the ledger once, in order. */
public final class Consumer {
  private static final String SELECT = "SELECT e->>'subject', (e->'data'->>'amount')::bigint FROM ";
  private static final String ACCEPT =
      "json_array_elements(?::json) m, commitpost.inbox_accept('ledger', 'ordered', m) e";
  private static final String READY = "commitpost.inbox_ready('ledger', 'ordered') e";

  /** Commits the inbox's record and the effects together, and says whether it did. */
  private static boolean apply(String from, String... params) {
    try (var db = DriverManager.getConnection(System.getenv("JDBC_URL"));
        var inbox = db.prepareStatement(SELECT + from);
        var entry = db.prepareStatement("INSERT INTO ledger (order_id, amount) VALUES (?, ?)")) {
      db.setAutoCommit(false);
      for (int i = 0; i < params.length; i++) {
        inbox.setString(i + 1, params[i]);
      }
      for (var events = inbox.executeQuery(); events.next(); ) {
        entry.setString(1, events.getString(1));
        entry.setObject(2, events.getObject(2));
        entry.executeUpdate();
      }
      db.commit();
      return true;
    } catch (SQLException error) {
      System.err.println(error);
      return false;
    }
  }

  public static void main(String[] args) throws IOException, InterruptedException {
    int port = Integer.parseInt(System.getenv("PORT"));
    HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", port), 0);
    server.createContext("/", exchange -> {
      var body = new String(exchange.getRequestBody().readAllBytes(), StandardCharsets.UTF_8);
      exchange.sendResponseHeaders(apply(ACCEPT, body) ? 204 : 500, -1); // Only after the commit.
    });
    server.start();
    while (true) {
      apply(READY); // Parked events that have become ready since.
      Thread.sleep(1000);
    }
  }
}
