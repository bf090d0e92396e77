import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.SQLException;

/** Records a payment and its event in one transaction. Usage: Producer ORDER AMOUNT */
public final class Producer {
  private static final String PAY =
      "INSERT INTO orders VALUES (?, ?)"
          + " ON CONFLICT (id) DO UPDATE SET paid = orders.paid + excluded.paid";
  private static final String ENQUEUE =
      "INSERT INTO commitpost.outbox (aggregate_type, aggregate_id, event_type, payload)"
          + " VALUES ('order', ?, 'OrderPaid', json_build_object('amount', ?))";

  public static void main(String[] args) throws SQLException {
    // Closing the connection without a commit rolls back.
    try (Connection db = DriverManager.getConnection(System.getenv("JDBC_URL"))) {
      db.setAutoCommit(false);
      for (String sql : new String[] {PAY, ENQUEUE}) {
        try (PreparedStatement statement = db.prepareStatement(sql)) {
          statement.setString(1, args[0]);
          statement.setLong(2, Long.parseLong(args[1]));
          statement.executeUpdate();
        }
      }
      db.commit();
    }
  }
}
