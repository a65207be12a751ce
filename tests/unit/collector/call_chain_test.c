#include "collector/stack/call_chain.h"
#include "collector/stack/code_maps.h"
#include "common/error.h"
#include "common/util.h"
#include "tests/unit/property.h"

#include <elf.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr uint32_t PID = 7;
constexpr uint64_t PAGE_BYTES = 4096;
constexpr uint64_t PAGE_COUNT = 8;
constexpr uint64_t BASE_ADDRESS = 0x400000;
constexpr uint64_t STACK_POINTER = 0x7000000;
/* Page i of the test's file has a PLT stub at STUB_OFFSET + 16 * i, and a call that ends at RETURN_OFFSET. */
constexpr uint64_t STUB_OFFSET = 0x200;
constexpr uint64_t RETURN_OFFSET = 0x800;

struct fixture {
	int fd;
	struct bm_code_maps maps;
};

static int create_fixture(void **state)
{
	static uint8_t image[PAGE_COUNT * PAGE_BYTES];
	const Elf64_Ehdr header = { .e_ident = { 0x7f, 'E', 'L', 'F', ELFCLASS64, ELFDATA2LSB, EV_CURRENT },
				    .e_type = ET_DYN,
				    .e_machine = EM_X86_64,
				    .e_version = EV_CURRENT,
				    .e_phoff = sizeof(header),
				    .e_phentsize = sizeof(Elf64_Phdr),
				    .e_phnum = 1 };
	const Elf64_Phdr segment = { .p_type = PT_LOAD, .p_flags = PF_X, .p_filesz = sizeof(image) };
	struct fixture *fixture = calloc(1, sizeof(*fixture));

	assert_non_null(fixture);
	memcpy(mempcpy(image, &header, sizeof(header)), &segment, sizeof(segment));
	for (size_t page = 0; page < PAGE_COUNT; page++) {
		memcpy(image + page * (PAGE_BYTES + 16) + STUB_OFFSET, (const uint8_t[]){ 0xff, 0x25 }, 2);
		image[page * PAGE_BYTES + RETURN_OFFSET - 5] = 0xe8;
	}
	fixture->fd = memfd_create("code", MFD_CLOEXEC);
	assert_int_equal(write(fixture->fd, image, sizeof(image)), sizeof(image));
	*state = fixture;
	return 0;
}

static int free_fixture(void **state)
{
	struct fixture *fixture = *state;

	bm_code_maps_free(&fixture->maps);
	close(fixture->fd);
	free(fixture);
	return 0;
}

static void add_record(struct fixture *fixture, const struct perf_event_header *record)
{
	struct bm_error err;

	assert_int_equal(bm_code_maps_handle_record(&fixture->maps, record, &err), 0);
}

/* Maps page_count pages at first_page of process PID: from file_page, or anonymous ones if that is negative.
 */
static void map_pages(struct fixture *fixture, uint64_t first_page, uint64_t page_count, int file_page)
{
	union bm_record_buffer buffer;
	struct stat status;
	char path[32];

	assert_int_equal(fstat(fixture->fd, &status), 0);
	snprintf(path, sizeof(path), "/proc/%d/fd/%d", getpid(), fixture->fd);

	const struct bm_mmap2_record fixed = { .map = { .start = BASE_ADDRESS + first_page * PAGE_BYTES,
							.length = page_count * PAGE_BYTES,
							.offset = (uint64_t)file_page * PAGE_BYTES },
					       .inode = file_page < 0 ? 0 : status.st_ino };

	bm_record_make_mmap2(&buffer, &fixed, path, (struct bm_sample_id){ PID, (uint32_t)getpid(), 0 });
	add_record(fixture, &buffer.header);
}

/* Returns the page of the file that process pid has mapped at page, or -1. */
static int find_file_page(const struct fixture *fixture, uint32_t pid, uint64_t page)
{
	for (int file_page = 0; file_page < (int)PAGE_COUNT; file_page++)
		if (bm_process_code_get_leaf_rule(bm_code_maps_get_process(&fixture->maps, pid),
						  BASE_ADDRESS + page * PAGE_BYTES + STUB_OFFSET +
							  16 * (uint64_t)file_page)
			    .base != BM_BASE_UNKNOWN)
			return file_page;
	return -1;
}

static void test_random_mappings_replace_overlapped_pages(void **state)
{
	int expected[PAGE_COUNT];

	memset(expected, -1, sizeof(expected));
	for (uint64_t round = 1; round <= 300; round++) {
		uint64_t random = bm_hash_u64(round), count = 1 + random % PAGE_COUNT;
		uint64_t first = (random >> 8) % (PAGE_COUNT - count + 1);
		int file_page = (int)((random >> 16) % (PAGE_COUNT - count + 2)) - 1;

		map_pages(*state, first, count, file_page);
		for (uint64_t i = 0; i < count; i++)
			expected[first + i] = file_page < 0 ? -1 : file_page + (int)i;
		for (uint64_t page = 0; page < PAGE_COUNT; page++)
			assert_int_equal(find_file_page(*state, PID, page), expected[page]);
	}
}

static void test_file_stays_open_until_last_process_drops_it(void **state)
{
	struct fixture *fixture = *state;
	const struct bm_sample_id parent = { PID, PID, 0 }, child = { PID + 1, PID + 1, 0 };
	union bm_record_buffer buffer;

	map_pages(fixture, 0, 1, 3);
	add_record(fixture, bm_record_make_task(&buffer, PERF_RECORD_FORK, 0, PID, child));
	add_record(fixture, bm_record_make_exec(&buffer, "other", parent));
	add_record(fixture,
		   bm_record_make_task(&buffer, PERF_RECORD_EXIT, 0, PID, child)); /* of one thread */
	assert_int_equal(find_file_page(fixture, parent.pid, 0), -1);
	assert_int_equal(find_file_page(fixture, child.pid, 0), 3);
	add_record(fixture,
		   bm_record_make_task(&buffer, PERF_RECORD_EXIT, BM_MISC_PROCESS_ENDED, PID, child));
	assert_int_equal(fixture->maps.files.count, 0);
}

static void test_chain_of_hardware_sample_requires_evidence(void **state)
{
	constexpr uint64_t stub = BASE_ADDRESS + STUB_OFFSET;
	constexpr uint64_t caller = BASE_ADDRESS + RETURN_OFFSET;
	static const struct {
		const char *name;
		uint64_t ip, top_word;
		struct perf_branch_entry entry;
		uint16_t misc;
		uint32_t expected_count;
	} cases[] = {
		{ "after a call", stub, caller, { .to = stub, .type = PERF_BR_CALL }, .expected_count = 2 },
		{ "a word that follows no call", stub, caller + 1, { .to = stub }, .expected_count = 1 },
		{ "a leaf without a rule", stub + 1, caller, { .to = stub }, .expected_count = 1 },
		{ "lost mappings", stub, caller, { .to = stub }, BM_MISC_MAPPINGS_LOST, 1 },
		{ "skid past a branch", stub, caller, { .to = stub + 1 }, .expected_count = 0 },
		{ "skid into the kernel", ~stub, caller, { .to = ~stub }, .expected_count = 0 },
		{ "a jump with a rule",
		  stub,
		  caller,
		  { .from = stub, .to = stub, .type = PERF_BR_IND },
		  .expected_count = 2 },
		{ "a jump without a rule",
		  stub,
		  caller,
		  { .from = caller, .to = stub, .type = PERF_BR_IND },
		  .expected_count = 0 },
	};
	static struct bm_stack_snapshot snapshot = { .stack_pointer = STACK_POINTER,
						     .top_address = STACK_POINTER,
						     .chunk_count = 1 };
	struct fixture *fixture = *state;
	struct bm_sample_chain chain;

	map_pages(fixture, 0, 1, 0);
	for (size_t i = 0; i < BM_COUNT(cases); i++) {
		const struct bm_sample_record sample = { .header.misc = cases[i].misc,
							 .ip = cases[i].ip,
							 .pid = PID };

		memcpy(snapshot.data, &cases[i].top_word, sizeof(cases[i].top_word));
		bm_call_chain_compute_for_sample(&fixture->maps, &sample, &cases[i].entry, 1, &snapshot,
						 &chain);
		if (chain.count != cases[i].expected_count)
			fail_msg("%s: %u addresses, expected %u", cases[i].name, chain.count,
				 cases[i].expected_count);
		assert_memory_equal(chain.addresses, ((const uint64_t[]){ cases[i].ip, caller }),
				    chain.count * sizeof(uint64_t));
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(test_random_mappings_replace_overlapped_pages, create_fixture,
						free_fixture),
		cmocka_unit_test_setup_teardown(test_file_stays_open_until_last_process_drops_it,
						create_fixture, free_fixture),
		cmocka_unit_test_setup_teardown(test_chain_of_hardware_sample_requires_evidence,
						create_fixture, free_fixture),
	};

	return cmocka_run_group_tests(tests, nullptr, nullptr);
}
