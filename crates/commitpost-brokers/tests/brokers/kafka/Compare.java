import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Reads COUNT records of the topic FROM and sends each key to the topic TO. Prints a line a record:
 * its id, its partition, the partition that this client chose, its key and its value.
 *
 * <p>Arguments: BROKER FROM TO COUNT
 */
public final class Compare {
    private Compare() {}

    public static void main(String[] args) throws Exception {
        Map<String, Object> reading =
                Map.of("bootstrap.servers", args[0], "group.id", "java", "auto.offset.reset", "earliest");
        Map<String, Object> writing = Map.of("bootstrap.servers", args[0], "linger.ms", 0);
        var in = new ByteArrayDeserializer();
        var out = new ByteArraySerializer();
        try (var consumer = new KafkaConsumer<>(reading, in, in);
                var producer = new KafkaProducer<>(writing, out, out)) {
            consumer.subscribe(List.of(args[1]));
            for (int left = Integer.parseInt(args[3]); left > 0; ) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    var sent = producer.send(new ProducerRecord<>(args[2], record.key(), record.value()));
                    System.out.printf(
                            "%s %d %d %s %s%n",
                            new String(record.headers().lastHeader("ce_id").value(), StandardCharsets.UTF_8),
                            record.partition(),
                            sent.get().partition(),
                            HexFormat.of().formatHex(record.key()),
                            HexFormat.of().formatHex(record.value()));
                    left--;
                }
            }
        }
    }
}
