// Uses librdmacm, and prints what happened in words that do not differ from run to run.
//
// usage: connections tour ADDRESS        both ends of everything, on the device that has ADDRESS
//        connections reach ADDRESS...    binds each address, and resolves it
//        connections serve               listens on the wildcard until one request has come
//        connections call ADDRESS        asks that listener for a connection
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PORT = 7100, UNUSED_PORT = 7199, TIMEOUT_MS = 60000 };

#define MUST(condition) \
    do if (!(condition)) { perror(#condition); exit(1); } while (0)

static struct rdma_event_channel *new_channel(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    MUST(channel);
    return channel;
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space) {
    struct rdma_cm_id *id;
    MUST(!rdma_create_id(channel, &id, NULL, space));
    return id;
}

// Valid until the next call.
static struct sockaddr *at(const char *ip, int port) {
    static struct sockaddr_in6 six;
    static struct sockaddr_in four;
    six = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port)};
    four = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
    if (inet_pton(AF_INET, ip, &four.sin_addr) == 1) return (struct sockaddr *)&four;
    MUST(inet_pton(AF_INET6, ip, &six.sin6_addr) == 1);
    return (struct sockaddr *)&six;
}

static const char *text_of(struct sockaddr *address) {
    static char text[INET6_ADDRSTRLEN];
    void *ip = &((struct sockaddr_in *)address)->sin_addr;
    if (address->sa_family == AF_INET6) ip = &((struct sockaddr_in6 *)address)->sin6_addr;
    return inet_ntop(address->sa_family, ip, text, sizeof text);
}

static int report(const char *what, int result) {
    printf("%s: %s\n", what, result ? strerror(errno) : "ok");
    return result;
}

// Waits for an event, prints it, and returns the id that it is about.
static struct rdma_cm_id *hear(struct rdma_event_channel *channel) {
    struct rdma_cm_event *event;
    MUST(!rdma_get_cm_event(channel, &event));
    struct rdma_cm_id *id = event->id;
    printf("%s, status %d", rdma_event_str(event->event), event->status);
    if (id->verbs)
        printf(", on %s at %s", id->verbs->device->name, text_of(rdma_get_local_addr(id)));
    if (id->ps == RDMA_PS_TCP && event->param.conn.private_data_len)
        printf(", saying \"%.16s\"", (const char *)event->param.conn.private_data);
    puts("");
    MUST(!rdma_ack_cm_event(event));
    return id;
}

static void add_queue_pair(struct rdma_cm_id *id) {
    struct ibv_qp_init_attr wanted = {.cap = {1, 1, 1, 1}, .qp_type = id->qp_type};
    MUST(!rdma_create_qp(id, NULL, &wanted));
}

static void destroy(struct rdma_cm_id *id) {
    if (id->qp) rdma_destroy_qp(id);
    MUST(!rdma_destroy_id(id));
}

static struct rdma_conn_param *saying(const char *words) {
    static struct rdma_conn_param parameters;
    parameters.private_data = words;
    parameters.private_data_len = strlen(words) + 1;
    return &parameters;
}

static struct rdma_cm_id *call(const char *ip, int port, enum rdma_port_space space) {
    struct rdma_cm_id *id = new_id(new_channel(), space);
    MUST(!rdma_resolve_addr(id, NULL, at(ip, port), TIMEOUT_MS));
    hear(id->channel);
    MUST(!rdma_resolve_route(id, TIMEOUT_MS));
    hear(id->channel);
    add_queue_pair(id);
    MUST(!rdma_connect(id, saying("hello")));
    return id;
}

static struct rdma_cm_id *listen_on(const char *ip, enum rdma_port_space space) {
    struct rdma_cm_id *id = new_id(new_channel(), space);
    MUST(!rdma_bind_addr(id, at(ip, PORT)));
    MUST(!rdma_listen(id, 4));
    return id;
}

static void tour_connections(const char *ip) {
    struct rdma_cm_id *listener = listen_on(ip, RDMA_PS_TCP);
    struct rdma_cm_id *client = call(ip, PORT, RDMA_PS_TCP);
    struct rdma_cm_id *server = hear(listener->channel);
    MUST(!rdma_migrate_id(server, new_channel()));
    add_queue_pair(server);
    MUST(!rdma_accept(server, saying("welcome")));
    hear(client->channel);
    hear(server->channel);
    MUST(!rdma_disconnect(client));
    hear(server->channel);
    MUST(!rdma_disconnect(server));
    hear(client->channel);
    destroy(server);
    destroy(client);

    client = call(ip, PORT, RDMA_PS_TCP);
    MUST(!rdma_reject(hear(listener->channel), "go away", sizeof "go away"));
    hear(client->channel);
    hear(call(ip, UNUSED_PORT, RDMA_PS_TCP)->channel);

    report("bind a taken port", rdma_bind_addr(new_id(NULL, RDMA_PS_TCP), at(ip, PORT)));
    report("listen twice", rdma_listen(listener, 4));
    destroy(listener);
}

static void tour_datagrams(const char *ip) {
    struct rdma_cm_id *listener = listen_on(ip, RDMA_PS_UDP);
    struct rdma_cm_id *client = call(ip, PORT, RDMA_PS_UDP);
    struct rdma_cm_id *server = hear(listener->channel);
    add_queue_pair(server);
    MUST(!rdma_accept(server, saying("welcome")));
    hear(client->channel);
}

static void tour_multicast(const char *ip) {
    struct rdma_cm_id *member = new_id(new_channel(), RDMA_PS_UDP);
    const char *group = "239.0.0.7";
    MUST(!rdma_bind_addr(member, at(ip, 0)));
    MUST(!rdma_join_multicast(member, at(group, 0), NULL));
    hear(member->channel);
    report("leave", rdma_leave_multicast(member, at(group, 0)));
    destroy(member);
}

static void tour_file(const char *ip) {
    struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
    struct rdma_cm_event *event;
    int yes = 1;
    char byte = 8;
    report("reuse", rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &yes, sizeof yes));
    report("tos", rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &byte, sizeof byte));
    report("long tos", rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &yes, sizeof yes));
    report("notify too early", rdma_notify(id, IBV_EVENT_COMM_EST));
    report("read", read(id->channel->fd, &byte, 1) < 0);
    MUST(!fcntl(id->channel->fd, F_SETFL, O_NONBLOCK));
    report("no event", rdma_get_cm_event(id->channel, &event));

    // The event moves with the id, and makes the other file readable.
    struct pollfd old = {id->channel->fd, POLLIN | POLLOUT};
    MUST(!rdma_resolve_addr(id, NULL, at(ip, PORT), TIMEOUT_MS));
    MUST(poll(&old, 1, TIMEOUT_MS) == 1);
    MUST(!rdma_migrate_id(id, new_channel()));
    struct pollfd both[] = {old, {id->channel->fd, POLLIN}};
    MUST(poll(both, 2, TIMEOUT_MS) == 1);
    printf("polled %d, then %d and %d\n", old.revents, both[0].revents, both[1].revents);
    hear(id->channel);

    if (!fork()) _exit(!report("write in a child", rdma_resolve_route(id, TIMEOUT_MS)));
    wait(NULL);
}

static void reach(const char *ip) {
    printf("%s\n", ip);
    report("bind", rdma_bind_addr(new_id(NULL, RDMA_PS_TCP), at(ip, 0)));
    struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
    if (!report("resolve", rdma_resolve_addr(id, NULL, at(ip, PORT), 1000))) hear(id->channel);
    destroy(id);
}

static void serve(void) {
    struct rdma_cm_id *listener = listen_on("0.0.0.0", RDMA_PS_TCP);
    struct rdma_cm_event *event;
    struct pollfd readable = {listener->channel->fd, POLLIN};
    // Were it woken for a request that it may not hear, it would find no event.
    MUST(!fcntl(readable.fd, F_SETFL, O_NONBLOCK));
    MUST(poll(&readable, 1, -1) == 1);
    MUST(!rdma_reject(hear(listener->channel), "heard", sizeof "heard"));
    report("another event", rdma_get_cm_event(listener->channel, &event));
    destroy(listener);
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    MUST(argc > 1);
    // This is a macro, which links the provider into a static program.
    MUST(ibv_get_device_list(NULL));
    if (!strcmp(argv[1], "tour") && argc == 3) {
        tour_connections(argv[2]);
        tour_datagrams(argv[2]);
        if (!strchr(argv[2], ':')) tour_multicast(argv[2]);
        tour_file(argv[2]);
    } else if (!strcmp(argv[1], "reach")) {
        for (int i = 2; i < argc; i++) reach(argv[i]);
    } else if (!strcmp(argv[1], "call") && argc == 3) {
        hear(call(argv[2], PORT, RDMA_PS_TCP)->channel);
    } else {
        MUST(!strcmp(argv[1], "serve"));
        serve();
    }
}
