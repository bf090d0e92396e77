import java.util.ArrayList;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.acl.*;
import org.apache.kafka.common.resource.*;

/** Adds ACLs, which the Rust client cannot. The arguments are a broker and then the rules. */
public class Allow {
    public static void main(String[] args) throws Exception {
        var rules = new ArrayList<AclBinding>();
        for (int i = 1; i < args.length; i++) {
            var words = args[i].split(" ");
            var operation = AclOperation.valueOf(words[1]);
            rules.add(new AclBinding(
                new ResourcePattern(ResourceType.valueOf(words[2]), words[3], PatternType.LITERAL),
                new AccessControlEntry("User:" + words[0], "*", operation, AclPermissionType.ALLOW)));
        }
        try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", args[0]))) {
            admin.createAcls(rules).all().get();
            while (!admin.describeAcls(AclBindingFilter.ANY).values().get().containsAll(rules)) {
                Thread.sleep(20);
            }
        }
    }
}
